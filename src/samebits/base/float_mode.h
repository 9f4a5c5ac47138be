// A host library may have switched denormals off or changed the rounding direction. Every entry
// into the core, and every worker, holds one of these so that it cannot change a result.
#pragma once
#include <cstdint>

namespace samebits {

class StandardFloatMode {
 public:
  StandardFloatMode();
  ~StandardFloatMode();
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace samebits
