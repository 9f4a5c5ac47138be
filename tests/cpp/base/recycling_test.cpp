#include "samebits/base/recycling.h"

#include <gtest/gtest.h>

#include <array>

#include "samebits/base/memory.h"

namespace samebits {

namespace {

constexpr int64_t kBytes = 1'000'003;

TEST(Recycling, GivesAFreedBlockOutAgainAndNeverOneInUse) {
  const RecyclingScope scope;
  std::shared_ptr<std::byte> first = allocate(kBytes);
  const std::byte* address = first.get();
  const std::shared_ptr<std::byte> second = allocate(kBytes);
  EXPECT_NE(second.get(), address);
  first.reset();
  const std::shared_ptr<std::byte> larger = allocate(kBytes + 1);
  EXPECT_NE(larger.get(), address);
  first = allocate(kBytes);
  EXPECT_EQ(first.get(), address);
  EXPECT_NE(allocate(kBytes).get(), address);
}

TEST(Recycling, KeepsNoMoreThanItsLimit) {
  constexpr int64_t kLarge = (int64_t{20} << 20) + 1;
  static int fresh_blocks = 0;
  const auto counted = [](int64_t) {
    ++fresh_blocks;
    return std::make_shared<std::byte>();
  };
  const RecyclingScope scope;
  for (const int expected : {5, 2}) {
    fresh_blocks = 0;
    std::array<std::shared_ptr<std::byte>, 5> blocks;
    for (std::shared_ptr<std::byte>& block : blocks) {
      block = recycled_or(counted, kLarge);
    }
    EXPECT_EQ(fresh_blocks, expected);
  }
}

}  // namespace

}  // namespace samebits
