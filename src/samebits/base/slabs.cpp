#include "samebits/base/slabs.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"

namespace samebits {

namespace {

constexpr int64_t kHugePageBytes = int64_t{2} << 20;
constexpr int64_t kSlabBytes = int64_t{32} << 20;
constexpr int64_t kSmallestInSlab = int64_t{32} << 10;

thread_local SlabScope* innermost_scope = nullptr;

}  // namespace

// A slab comes straight from mmap, because malloc's memory may already be backed by small pages.
class Slab {
 public:
  // If mmap fails, the slab is empty and has room for nothing.
  explicit Slab(int64_t bytes) {
    const int64_t size = checked_add(bytes, kHugePageBytes);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start != MAP_FAILED) {
      start_ = static_cast<std::byte*>(start);
      size_ = size;
      used_ = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % kHugePageBytes);
      advise_huge_pages(start_, size_);
    }
  }
  ~Slab() { unmap_from(0); }
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;

  bool has_room_for(int64_t bytes) const { return bytes <= size_ - used_; }

  std::byte* cut(int64_t bytes) {
    charge_.add(bytes);
    return start_ + std::exchange(used_, round_up(used_ + bytes, kAlignment));
  }

  // Unmaps the part that was never used, which includes the rest of the last huge page.
  void close() { unmap_from(round_up(used_, sysconf(_SC_PAGESIZE))); }

 private:
  void unmap_from(int64_t offset) {
    if (offset < size_) {
      munmap(start_ + offset, size_ - offset);
      size_ = offset;
    }
  }

  std::byte* start_ = nullptr;
  int64_t size_ = 0;
  int64_t used_ = 0;
  MemoryCharge charge_;
};

SlabScope::SlabScope() : outer_(std::exchange(innermost_scope, this)) {}

SlabScope::~SlabScope() {
  innermost_scope = outer_;
  if (slab_) {
    slab_->close();
  }
}

std::shared_ptr<std::byte> allocate_weights(int64_t bytes) {
  if (innermost_scope == nullptr || bytes < kSmallestInSlab) {
    return allocate(bytes);
  }
  std::shared_ptr<Slab>& slab = innermost_scope->slab_;
  if (!slab || !slab->has_room_for(bytes)) {
    if (slab) {
      slab->close();
    }
    slab = std::make_shared<Slab>(std::max(bytes, kSlabBytes));
  }
  return slab->has_room_for(bytes) ? std::shared_ptr<std::byte>(slab, slab->cut(bytes))
                                   : allocate(bytes);
}

}  // namespace samebits
