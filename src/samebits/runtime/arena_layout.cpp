#include "samebits/runtime/arena_layout.h"

#include <algorithm>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"

namespace samebits {

namespace {

int64_t padded(int64_t bytes) {
  return checked_mul(std::max<int64_t>(ceil_div(bytes, kAlignment), 1), kAlignment);
}

}  // namespace

void ArenaLayout::add_hole(int64_t offset, int64_t size) {
  if (size > 0) {
    holes_.emplace(offset, size);
    by_size_.emplace(size, offset);
  }
}

int64_t ArenaLayout::remove_hole(int64_t offset) {
  const int64_t size = holes_.extract(offset).mapped();
  by_size_.erase({size, offset});
  return size;
}

int64_t ArenaLayout::take(int64_t bytes) {
  const int64_t size = padded(bytes);
  if (const auto best = by_size_.lower_bound({size, 0}); best != by_size_.end()) {
    const int64_t offset = best->second;
    add_hole(offset + size, remove_hole(offset) - size);
    return offset;
  }
  int64_t offset = end_;
  if (!holes_.empty() && holes_.rbegin()->first + holes_.rbegin()->second == end_) {
    offset -= remove_hole(holes_.rbegin()->first);
  }
  end_ = checked_add(offset, size);
  return offset;
}

void ArenaLayout::give_back(int64_t offset, int64_t bytes) {
  int64_t end = offset + padded(bytes);
  if (holes_.contains(end)) {
    end += remove_hole(end);
  }
  const auto before = std::make_reverse_iterator(holes_.lower_bound(offset));
  if (before != holes_.rend() && before->first + before->second == offset) {
    offset -= remove_hole(before->first);
  }
  add_hole(offset, end - offset);
}

}  // namespace samebits
