#include "samebits/train/recipe.h"

#include <cmath>

#include "samebits/base/float_mode.h"
#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

// From this many batches on, each moves a static range by the same share.
constexpr int64_t kAveragedBatches = 100;

Tensor range_of(float low, float high) { return Tensor::of(std::vector<float>{low, high}); }

void check_range(const Tensor& range) {
  if (range.dtype() != DType::kFloat32 || range.shape() != Shape{2}) {
    throw ValueError("a range is ", range.dtype(), range.shape(), "; it must be float32[2]");
  }
}

}  // namespace

bool Recipe::is_symmetric() const {
  const std::array<float, 2> sample{-1, 2};
  Summary summary;
  summary.squares.add(sample);
  summary.histogram.add(sample);
  return method.choose({sample[0], sample[1], summary, format->type()}).symmetric;
}

void Recipe::fix_range(float low, float high) {
  if (low > 0 || high < 0) {
    throw ValueError("act_range is ", low, " to ", high, "; it must hold 0");
  }
  const float bound = std::isnan(low) || -low > high ? -low : high;
  static_range = is_symmetric() ? ClipRange{-bound, bound, true} : ClipRange{low, high, false};
}

Tensor batch_range(const Context& context, const Tensor& x, const Recipe& recipe) {
  const StandardFloatMode mode;
  const Tensor values = as_float32(context, x, "lhs");
  if (values.count() == 0) {
    return range_of(INFINITY, -INFINITY);
  }
  float low = 0;
  float high = 0;
  context.kernels.widen_range(values.data<float>(), values.count(), false, &low, &high);
  if (std::isnan(low)) {
    return range_of(-INFINITY, INFINITY);
  }
  ClipRange range{};
  summarize(context, values, Grouping(values.shape(), {}), recipe.method.needs(),
            [&](int64_t /*group*/, const Summary& summary) {
              range = recipe.method.choose({low, high, summary, recipe.format->type()});
            });
  return range_of(range.low, range.high);
}

Tensor moved_range(const Tensor& range, int64_t batches, const Tensor& seen) {
  const StandardFloatMode mode;
  check_range(range);
  check_range(seen);
  const auto* old = range.data<float>();
  const auto* ends = seen.data<float>();
  if (!std::isfinite(ends[0]) || !std::isfinite(ends[1])) {
    return range.clone();
  }
  if (batches <= 0) {
    return seen.clone();
  }
  const auto parts = static_cast<float>(std::min(batches, kAveragedBatches - 1) + 1);
  return range_of(old[0] + (ends[0] - old[0]) / parts, old[1] + (ends[1] - old[1]) / parts);
}

}  // namespace samebits
