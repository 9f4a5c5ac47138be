// Chooses offsets in one block for buffers that come and go, reusing the space of dead ones.
#pragma once
#include <cstdint>
#include <map>

namespace samebits {

class ArenaLayout {
 public:
  // Returns an offset that is aligned to a cache line.
  int64_t take(int64_t bytes);
  void give_back(int64_t offset, int64_t bytes);
  int64_t bytes() const { return end_; }

 private:
  // Size by offset. Neighbours are always joined.
  std::map<int64_t, int64_t> holes_;
  int64_t end_ = 0;
};

}  // namespace samebits
