#include "samebits/base/slabs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "samebits/base/checked.h"
#include "samebits/base/error.h"
#include "samebits/base/limits.h"
#include "samebits/base/memory.h"

namespace samebits {

namespace {

constexpr int64_t kLayerBytes = 100'003;

TEST(Slabs, PutBlocksSideBySide) {
  const SlabScope scope;
  const std::shared_ptr<std::byte> first = allocate_weights(kLayerBytes);
  const std::shared_ptr<std::byte> second = allocate_weights(kLayerBytes);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(first.get()) % kAlignment, 0U);
  EXPECT_EQ(second.get() - first.get(), round_up(kLayerBytes, kAlignment));
}

TEST(Slabs, LeaveOutWhatAnInnerScopeTakes) {
  const SlabScope outer;
  const std::shared_ptr<std::byte> first = allocate_weights(kLayerBytes);
  {
    const SlabScope inner;
    EXPECT_NE(allocate_weights(kLayerBytes), nullptr);
  }
  EXPECT_EQ(allocate_weights(kLayerBytes).get() - first.get(), round_up(kLayerBytes, kAlignment));
}

TEST(Slabs, KeepBlocksOfAnySizeWholeAfterTheScope) {
  const std::vector<int64_t> sizes = {7, kLayerBytes, (int64_t{35} << 20) + 1, 0, kLayerBytes};
  std::vector<std::shared_ptr<std::byte>> blocks;
  {
    const SlabScope scope;
    for (const int64_t bytes : sizes) {
      blocks.push_back(allocate_weights(bytes));
    }
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    std::fill_n(blocks[i].get(), sizes[i], static_cast<std::byte>(i + 1));
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    const std::byte* block = blocks[i].get();
    EXPECT_EQ(std::count(block, block + sizes[i], static_cast<std::byte>(i + 1)), sizes[i]);
    blocks[i].reset();
  }
}

TEST(Slabs, KeepTheirBytesWhileTheyMoveToHugePagesOrAreFreedFirst) {
  constexpr int64_t kBytes = (int64_t{5} << 20) + 1;
  SmallPages small_pages;
  std::shared_ptr<std::byte> block;
  {
    const SlabScope scope(&small_pages);
    allocate_weights(int64_t{33} << 20);
    block = allocate_weights(kBytes);
  }
  std::fill_n(block.get(), kBytes, std::byte{7});
  for (int run = 0; run < 3; ++run) {
    small_pages.note_use();
  }
  EXPECT_EQ(std::count(block.get(), block.get() + kBytes, std::byte{7}), kBytes);
}

void take_all_memory(MemoryCharge& charge) {
  for (int64_t bytes = memory_limit(); bytes > 0;) {
    try {
      charge.add(bytes);
    } catch (const ValueError&) {
      bytes /= 2;
    }
  }
}

TEST(Slabs, CountAgainstTheMemoryLimitUntilTheyAreFreed) {
  MemoryCharge rest;
  {
    const SlabScope scope;
    const std::shared_ptr<std::byte> block = allocate_weights(kLayerBytes);
    take_all_memory(rest);
    EXPECT_THROW(allocate_weights(kLayerBytes), ValueError);
  }
  const SlabScope scope;
  EXPECT_NO_THROW(allocate_weights(kLayerBytes));
}

}  // namespace

}  // namespace samebits
