#include "samebits/base/recycling.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>

namespace samebits {

namespace {

constexpr int64_t kSmallestKept = int64_t{64} << 10;
constexpr int64_t kMostKeptBytes = int64_t{64} << 20;
constexpr size_t kMostKeptBlocks = 64;

thread_local bool is_recycling = false;

struct Block {
  std::shared_ptr<std::byte> memory;
  int64_t bytes = 0;
};

// No thread waits for the lock. If a fork leaves it locked, the child merely stops recycling.
class KeptBlocks {
 public:
  std::shared_ptr<std::byte> take(int64_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    auto* found = !lock ? blocks_.end()
                        : std::find_if(blocks_.begin(), blocks_.end(),
                                       [&](const Block& block) { return block.bytes == bytes; });
    if (found == blocks_.end()) {
      return nullptr;
    }
    std::rotate(found, found + 1, blocks_.end());
    return std::exchange(blocks_.back(), {}).memory;
  }

  void keep(Block block) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) {
      return;
    }
    std::shift_right(blocks_.begin(), blocks_.end(), 1);
    blocks_.front() = std::move(block);
    int64_t total = 0;
    for (Block& kept : blocks_) {
      total += kept.bytes;
      if (total > kMostKeptBytes) {
        kept = {};
      }
    }
  }

 private:
  std::mutex mutex_;
  // The most recently freed block comes first, since it is the likeliest to be in a cache.
  std::array<Block, kMostKeptBlocks> blocks_;
};

}  // namespace

RecyclingScope::RecyclingScope() : was_recycling_(std::exchange(is_recycling, true)) {}

RecyclingScope::~RecyclingScope() { is_recycling = was_recycling_; }

std::shared_ptr<std::byte> recycled_or(std::shared_ptr<std::byte> (*fresh)(int64_t),
                                       int64_t bytes) {
  if (!is_recycling || bytes < kSmallestKept || bytes > kMostKeptBytes / 2) {
    return fresh(bytes);
  }
  // Each block in use shares this list, because a block may be freed after statics are destroyed.
  static const auto kept = std::make_shared<KeptBlocks>();
  Block block{kept->take(bytes), bytes};
  if (!block.memory) {
    block.memory = fresh(bytes);
  }
  return {block.memory.get(),
          [block, home = kept](std::byte*) mutable { home->keep(std::move(block)); }};
}

}  // namespace samebits
