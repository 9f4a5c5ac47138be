// Allocates a model's packed weights side by side, in large blocks called slabs. Most layers are
// smaller than a huge page, so they can use huge pages, which spare TLB misses, only by sharing.
#pragma once
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace samebits {

class Slab;

// Slabs that start in small pages, and move to huge ones if they are used again. A virtual
// machine's host may take free huge pages back, and a model that starts in them then loads five
// times slower.
class SmallPages {
 public:
  SmallPages();
  // Call it before each use. The second call moves the slabs. Threads may call it at once.
  void note_use();

 private:
  friend class SlabScope;
  friend std::shared_ptr<std::byte> allocate_weights(int64_t bytes);

  // A forked child would get copies of the pages that it shares.
  const int generation_;
  int64_t bytes_ = 0;
  std::vector<std::pair<std::weak_ptr<Slab>, std::byte*>> pages_;
  std::atomic<int> uses_ = 0;
};

// While a SlabScope exists, allocate_weights() on its thread cuts blocks from shared slabs. A slab
// is freed with its last block, so use one scope for blocks that live equally long.
class SlabScope {
 public:
  // The first few hundred MB go to `small_pages`, if that is given.
  explicit SlabScope(SmallPages* small_pages = nullptr);
  ~SlabScope();
  SlabScope(const SlabScope&) = delete;
  SlabScope& operator=(const SlabScope&) = delete;

 private:
  friend std::shared_ptr<std::byte> allocate_weights(int64_t bytes);

  void close_slab();

  SlabScope* outer_;
  SmallPages* small_pages_;
  std::shared_ptr<Slab> slab_;
};

// Outside a SlabScope, and for small blocks, this is allocate().
std::shared_ptr<std::byte> allocate_weights(int64_t bytes);

}  // namespace samebits
