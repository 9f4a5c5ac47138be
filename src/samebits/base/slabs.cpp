#include "samebits/base/slabs.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "samebits/base/checked.h"
#include "samebits/base/fork.h"
#include "samebits/base/memory.h"

namespace samebits {

namespace {

constexpr int64_t kHugePageBytes = int64_t{2} << 20;
constexpr int64_t kSlabBytes = int64_t{32} << 20;
constexpr int64_t kSmallestInSlab = int64_t{32} << 10;
// Small pages cost more for each byte, and leaving them holds up a run.
constexpr int64_t kMostInSmallPages = int64_t{256} << 20;
// Linux's MADV_POPULATE_WRITE and MADV_COLLAPSE, which older headers lack and older kernels refuse.
constexpr int kPopulate = 23;
constexpr int kCollapse = 25;

void advise_linux([[maybe_unused]] std::byte* start, [[maybe_unused]] int64_t bytes,
                  [[maybe_unused]] int advice) {
#ifdef __linux__
  const auto into_page =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % sysconf(_SC_PAGESIZE));
  madvise(start - into_page, bytes + into_page, advice);
#endif
}

thread_local SlabScope* innermost_scope = nullptr;

}  // namespace

// A slab comes straight from mmap, because malloc's memory may already be backed by small pages.
class Slab {
 public:
  // If mmap fails, the slab is empty and has room for nothing.
  Slab(int64_t bytes, bool starts_small) : starts_small_(starts_small) {
    const int64_t size = checked_add(bytes, kHugePageBytes);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start != MAP_FAILED) {
      start_ = static_cast<std::byte*>(start);
      size_ = size;
      used_ = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % kHugePageBytes);
      first_ = used_;
      if (!starts_small) {
        advise_huge_pages(start_, size_);
      }
    }
  }
  ~Slab() { unmap_from(0); }
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;

  bool has_room_for(int64_t bytes) const { return bytes <= size_ - used_; }

  std::byte* cut(int64_t bytes) {
    charge_.add(bytes);
    if (starts_small_) {
      advise_linux(start_ + used_, bytes, kPopulate);
    }
    return start_ + std::exchange(used_, round_up(used_ + bytes, kAlignment));
  }

  // Unmaps the part that was never used, which includes the rest of the last huge page. Returns the
  // huge pages that are yet to be made.
  std::vector<std::byte*> close() {
    unmap_from(round_up(used_, sysconf(_SC_PAGESIZE)));
    std::vector<std::byte*> pages;
    for (int64_t at = first_; starts_small_ && at + kHugePageBytes <= size_; at += kHugePageBytes) {
      pages.push_back(start_ + at);
    }
    if (!pages.empty()) {
      advise_huge_pages(start_, size_);  // so that the system gets to them in time, too
    }
    return pages;
  }

 private:
  void unmap_from(int64_t offset) {
    if (offset < size_) {
      munmap(start_ + offset, size_ - offset);
      size_ = offset;
    }
  }

  bool starts_small_;
  std::byte* start_ = nullptr;
  int64_t first_ = 0;
  int64_t size_ = 0;
  int64_t used_ = 0;
  MemoryCharge charge_;
};

SmallPages::SmallPages() : generation_(fork_generation()) {}

void SmallPages::note_use() {
  if (uses_ > 1) {
    return;  // so that the count never wraps
  }
  const int earlier_uses = uses_++;
  if (earlier_uses != 1 || generation_ != fork_generation()) {
    return;
  }
  for (const auto& [slab, page] : pages_) {
    if (const std::shared_ptr<Slab> kept = slab.lock()) {
      advise_linux(page, kHugePageBytes, kCollapse);
    }
  }
}

SlabScope::SlabScope(SmallPages* small_pages)
    : outer_(std::exchange(innermost_scope, this)), small_pages_(small_pages) {}

SlabScope::~SlabScope() {
  innermost_scope = outer_;
  close_slab();
}

void SlabScope::close_slab() {
  for (std::byte* page : slab_ ? slab_->close() : std::vector<std::byte*>()) {
    small_pages_->pages_.emplace_back(slab_, page);
  }
  slab_.reset();
}

std::shared_ptr<std::byte> allocate_weights(int64_t bytes) {
  if (innermost_scope == nullptr || bytes < kSmallestInSlab) {
    return allocate(bytes);
  }
  std::shared_ptr<Slab>& slab = innermost_scope->slab_;
  if (!slab || !slab->has_room_for(bytes)) {
    innermost_scope->close_slab();
    const int64_t size = std::max(bytes, kSlabBytes);
    SmallPages* small = innermost_scope->small_pages_;
    slab = std::make_shared<Slab>(size,
                                  small != nullptr && (small->bytes_ += size) <= kMostInSmallPages);
  }
  return slab->has_room_for(bytes) ? std::shared_ptr<std::byte>(slab, slab->cut(bytes))
                                   : allocate(bytes);
}

}  // namespace samebits
