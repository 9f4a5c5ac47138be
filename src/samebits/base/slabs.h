// Allocates a model's packed weights side by side, in large blocks called slabs. Most layers are
// smaller than a huge page, so they can use huge pages, which spare TLB misses, only by sharing.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>

namespace samebits {

class Slab;

// While a SlabScope exists, allocate_weights() on its thread cuts blocks from shared slabs. A slab
// is freed with its last block, so use one scope for blocks that live equally long.
class SlabScope {
 public:
  SlabScope();
  ~SlabScope();
  SlabScope(const SlabScope&) = delete;
  SlabScope& operator=(const SlabScope&) = delete;

 private:
  friend std::shared_ptr<std::byte> allocate_weights(int64_t bytes);

  SlabScope* outer_;
  std::shared_ptr<Slab> slab_;
};

// Outside a SlabScope, and for small blocks, this is allocate().
std::shared_ptr<std::byte> allocate_weights(int64_t bytes);

}  // namespace samebits
