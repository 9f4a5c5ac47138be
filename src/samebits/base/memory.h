// Cache-line-aligned, uninitialised memory.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>

namespace samebits {

inline constexpr int64_t kAlignment = 64;

// The bytes added to a MemoryCharge count against memory_limit() until the charge is destroyed.
class MemoryCharge {
 public:
  MemoryCharge() = default;
  ~MemoryCharge();
  MemoryCharge(const MemoryCharge&) = delete;
  MemoryCharge& operator=(const MemoryCharge&) = delete;

  // Throws ValueError if the limit would be passed.
  void add(int64_t bytes);

 private:
  int64_t bytes_ = 0;
};

// Huge pages spare a large block most of its page faults and TLB misses.
void advise_huge_pages(std::byte* block, size_t size);

// Throws ValueError if the blocks in use would pass memory_limit(), or the system refuses.
std::shared_ptr<std::byte> allocate(int64_t bytes);

// A block that is reused from call to call, so that a steady workload allocates nothing.
class ReusedBuffer {
 public:
  // Earlier contents are lost. The block shrinks when a request is far smaller than its capacity.
  std::byte* reserve(int64_t bytes);

 private:
  std::shared_ptr<std::byte> block_;
  int64_t capacity_ = 0;
};

// The calling thread's working memory, valid until that thread's next call of this function.
std::byte* thread_scratch(int64_t bytes);

// Lays several arrays out in one block: add() each, allocate bytes(), then use the offsets.
class BlockLayout {
 public:
  template <typename T>
  struct Slot {
    int64_t offset;
    T* in(std::byte* block) const { return reinterpret_cast<T*>(block + offset); }
  };

  template <typename T>
  Slot<T> add(int64_t count) {
    return {append(count, sizeof(T))};
  }
  int64_t bytes() const { return bytes_; }

 private:
  int64_t append(int64_t count, int64_t item_bytes);

  int64_t bytes_ = 0;
};

}  // namespace samebits
