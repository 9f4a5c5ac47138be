#include "samebits/base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "samebits/base/checked.h"
#include "samebits/base/recycling.h"

namespace samebits {

namespace {

constexpr int64_t kHugePagesFromBytes = int64_t{4} << 20;
constexpr int64_t kAlwaysKeptBytes = int64_t{32} << 20;
constexpr int64_t kShrinkFactor = 4;

// Huge pages spare a large block most of its page faults and TLB misses.
void advise_huge_pages([[maybe_unused]] std::byte* block, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  const size_t to_page = -reinterpret_cast<uintptr_t>(block) % sysconf(_SC_PAGESIZE);
  madvise(block + to_page, size - to_page, MADV_HUGEPAGE);
#endif
}

std::shared_ptr<std::byte> allocate_fresh(int64_t bytes) {
  const auto size = static_cast<size_t>(std::max(bytes, kAlignment));
  // Aligned by hand: the allocator reuses freed blocks far better for plain requests.
  auto* block = static_cast<std::byte*>(::operator new(size + kAlignment));
  std::byte* start = block + -reinterpret_cast<uintptr_t>(block) % kAlignment;
  if (bytes >= kHugePagesFromBytes) {
    advise_huge_pages(start, size);
  }
  return {start, [block](std::byte*) { ::operator delete(block); }};
}

}  // namespace

std::shared_ptr<std::byte> allocate(int64_t bytes) { return recycled_or(allocate_fresh, bytes); }

std::byte* ReusedBuffer::reserve(int64_t bytes) {
  const bool oversized = capacity_ > kAlwaysKeptBytes && capacity_ / kShrinkFactor > bytes;
  if (!block_ || bytes > capacity_ || oversized) {
    block_.reset();
    block_ = allocate(bytes);
    capacity_ = bytes;
  }
  return block_.get();
}

std::byte* thread_scratch(int64_t bytes) {
  thread_local ReusedBuffer buffer;
  return buffer.reserve(bytes);
}

int64_t BlockLayout::append(int64_t count, int64_t item_bytes) {
  const int64_t offset = bytes_;
  const int64_t lines = ceil_div(checked_mul(count, item_bytes), kAlignment);
  bytes_ = checked_add(bytes_, checked_mul(lines, kAlignment));
  return offset;
}

}  // namespace samebits
