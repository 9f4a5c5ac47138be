// Chooses offsets in one block for buffers that come and go, reusing the space of dead ones.
#pragma once
#include <cstdint>
#include <map>
#include <set>

namespace samebits {

class ArenaLayout {
 public:
  // Returns an offset that is aligned to a cache line: that of the smallest hole that is large
  // enough, or else at the end.
  int64_t take(int64_t bytes);
  void give_back(int64_t offset, int64_t bytes);
  int64_t bytes() const { return end_; }

 private:
  void add_hole(int64_t offset, int64_t size);
  // Returns its size.
  int64_t remove_hole(int64_t offset);

  // Each hole's size by its offset. Neighbours are always joined.
  std::map<int64_t, int64_t> holes_;
  // The same holes, as size and offset.
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t end_ = 0;
};

}  // namespace samebits
