// Another library in the process may have switched denormals off or changed the rounding direction,
// which would change results. A StandardFloatMode sets IEEE's defaults on its thread for as long as
// it exists. Every entry into the core holds one, and so does every worker thread.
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
