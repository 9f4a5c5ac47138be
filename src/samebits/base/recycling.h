// Keeps freed blocks of memory for reuse. Training asks for the same large blocks at every step.
// The C library gives such blocks back to the system as they are freed, and faulting their pages
// in again would cost a fifth of a step.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>

namespace samebits {

// While a RecyclingScope exists, the large blocks that its thread allocates are marked to be kept
// when any thread frees them. The process keeps at most 64 MiB in this way.
class RecyclingScope {
 public:
  RecyclingScope();
  ~RecyclingScope();
  RecyclingScope(const RecyclingScope&) = delete;
  RecyclingScope& operator=(const RecyclingScope&) = delete;

 private:
  bool was_recycling_;
};

// Returns a kept block of this size, or else a new one from `fresh`. Only allocate() calls this.
std::shared_ptr<std::byte> recycled_or(std::shared_ptr<std::byte> (*fresh)(int64_t), int64_t bytes);

}  // namespace samebits
