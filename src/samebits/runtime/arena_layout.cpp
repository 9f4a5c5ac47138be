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

int64_t ArenaLayout::take(int64_t bytes) {
  const int64_t size = padded(bytes);
  auto best = holes_.end();
  for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
    if (hole->second >= size && (best == holes_.end() || hole->second < best->second)) {
      best = hole;
    }
  }
  if (best != holes_.end()) {
    const auto [offset, room] = *best;
    holes_.erase(best);
    if (room > size) {
      holes_[offset + size] = room - size;
    }
    return offset;
  }
  int64_t offset = end_;
  if (!holes_.empty() && holes_.rbegin()->first + holes_.rbegin()->second == end_) {
    offset = holes_.rbegin()->first;
    holes_.erase(offset);
  }
  end_ = checked_add(offset, size);
  return offset;
}

void ArenaLayout::give_back(int64_t offset, int64_t bytes) {
  const auto hole = holes_.emplace(offset, padded(bytes)).first;
  const auto join_next = [&](auto first) {
    const auto second = std::next(first);
    if (second != holes_.end() && first->first + first->second == second->first) {
      first->second += second->second;
      holes_.erase(second);
    }
  };
  join_next(hole);
  if (hole != holes_.begin()) {
    join_next(std::prev(hole));
  }
}

}  // namespace samebits
