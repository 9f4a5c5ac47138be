#include "samebits/quantize/differences.h"

#include <algorithm>
#include <cmath>

#include "samebits/base/error.h"
#include "samebits/base/float_mode.h"

namespace samebits {

namespace {

// The same infinity on both sides, as in a masked score, is no difference.
bool counts(float expected, float actual) { return !std::isinf(expected) || expected != actual; }

}  // namespace

void Difference::add(const Tensor& expected, const Tensor& actual) {
  const Difference whole = differences_along(expected.reshaped({1, expected.count()}),
                                             actual.reshaped({1, actual.count()}), 0)
                               .front();
  signal += whole.signal;
  product += whole.product;
  noise += whole.noise;
}

double Difference::cosine() const {
  const double exact = product / std::sqrt(signal * (noise + 2 * product - signal));
  if (noise == 0) {
    return 1;
  }
  return std::isfinite(exact) ? std::clamp(exact, -1.0, 1.0) : 0;
}

std::vector<Difference> differences_along(const Tensor& expected, const Tensor& actual, int axis) {
  if (expected.shape() != actual.shape() || expected.dtype() != DType::kFloat32 ||
      actual.dtype() != DType::kFloat32) {
    throw ValueError("cannot compare ", expected.dtype(), ' ', expected.shape(), " with ",
                     actual.dtype(), ' ', actual.shape());
  }
  const StandardFloatMode mode;
  axis = normalize_axis(axis, expected.rank());
  const int64_t inner = expected.shape().count(axis + 1, expected.rank());
  std::vector<Difference> differences(expected.shape()[axis]);
  for (int64_t at = 0; at < expected.count();) {
    for (Difference& stored : differences) {
      Difference own = stored;
      for (const int64_t end = at + inner; at < end; ++at) {
        if (counts(expected.data<float>()[at], actual.data<float>()[at])) {
          own.add(expected.data<float>()[at], actual.data<float>()[at]);
        }
      }
      stored = own;
    }
  }
  return differences;
}

}  // namespace samebits
