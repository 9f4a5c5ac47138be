#include "samebits/base/memory.h"

#include <sys/mman.h>
#include <unistd.h>
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#endif

#include <algorithm>
#include <atomic>
#include <new>

#include "samebits/base/checked.h"
#include "samebits/base/interrupt.h"
#include "samebits/base/limits.h"
#include "samebits/base/recycling.h"

namespace samebits {

namespace {

constexpr int64_t kHugePagesFromBytes = int64_t{4} << 20;
constexpr int64_t kAlwaysKeptBytes = int64_t{32} << 20;
constexpr int64_t kShrinkFactor = 4;

std::atomic<int64_t> bytes_in_use = 0;

// A small block counts for more than its size, since a Tensor and its owner come with it.
int64_t charge_for(int64_t bytes) {
  constexpr int64_t kOverhead = 256;
  return checked_add(bytes, kOverhead);
}

void check_room_for(int64_t bytes) {
  const int64_t limit = memory_limit();
  if (charge_for(bytes) > limit - bytes_in_use) {
    throw ValueError("another ", bytes, " bytes are needed beside the ", bytes_in_use.load(),
                     " in use, and the limit is ", limit,
                     "; SAMEBITS_MEMORY_MB sets it, or else the machine's memory");
  }
}

std::byte* take_block(int64_t bytes) {
  check_room_for(bytes);
  void* block = ::operator new(bytes, std::nothrow);
  if (block == nullptr) {
    throw ValueError("another ", bytes,
                     " bytes are needed, and the system has no more memory for the process");
  }
  bytes_in_use += charge_for(bytes);
  return static_cast<std::byte*>(block);
}

std::shared_ptr<std::byte> allocate_fresh(int64_t bytes) {
  const int64_t size = std::max(bytes, kAlignment);
  // Aligned by hand: the allocator reuses freed blocks far better for plain requests.
  const int64_t padded = checked_add(size, kAlignment);
  std::byte* block = take_block(padded);
  std::byte* start = block + -reinterpret_cast<uintptr_t>(block) % kAlignment;
  if (bytes >= kHugePagesFromBytes) {
    advise_huge_pages(start, size);
  }
#ifdef ASAN_POISON_MEMORY_REGION
  // Poisons the padding, which would otherwise hide a short overrun from AddressSanitizer.
  ASAN_POISON_MEMORY_REGION(block, start - block);
  ASAN_POISON_MEMORY_REGION(start + bytes, block + padded - (start + bytes));
#endif
  return {start, [block, charge = charge_for(padded)](std::byte*) {
            ::operator delete(block);
            bytes_in_use -= charge;
          }};
}

}  // namespace

MemoryCharge::~MemoryCharge() { bytes_in_use -= bytes_; }

void MemoryCharge::add(int64_t bytes) {
  check_room_for(bytes);
  bytes_in_use += bytes;
  bytes_ += bytes;
}

void advise_huge_pages([[maybe_unused]] std::byte* block, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  const size_t to_page = -reinterpret_cast<uintptr_t>(block) % sysconf(_SC_PAGESIZE);
  madvise(block + to_page, size - to_page, MADV_HUGEPAGE);
#endif
}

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
  thread_local Reentrant<ReusedBuffer> buffer;
  return buffer.get().reserve(bytes);
}

int64_t BlockLayout::append(int64_t count, int64_t item_bytes) {
  const int64_t offset = bytes_;
  const int64_t lines = ceil_div(checked_mul(count, item_bytes), kAlignment);
  bytes_ = checked_add(bytes_, checked_mul(lines, kAlignment));
  return offset;
}

}  // namespace samebits
