#include "samebits/calib/range.h"

#include <cmath>
#include <limits>
#include <mutex>

namespace samebits {

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

}  // namespace

void refuse_non_finite(const Tensor& x, const char* name) {
  const auto* values = x.data<float>();
  const float* bad =
      std::find_if(values, values + x.count(), [](float value) { return !std::isfinite(value); });
  Shape position = x.shape();
  int64_t rest = bad - values;
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    position[axis] = rest % x.shape()[axis];
    rest /= x.shape()[axis];
  }
  throw ValueError(name, position, " is ", std::isnan(*bad) ? "NaN" : concat(*bad),
                   " in float32; calibration needs finite data");
}

Ranges::Ranges(int64_t groups) : low(groups, kInfinity), high(groups, -kInfinity) {}

void Ranges::widen(const Ranges& other) {
  for (size_t group = 0; group < low.size(); ++group) {
    // A NaN marks a group that was not finite, and stays.
    low[group] =
        std::isnan(other.low[group]) ? other.low[group] : std::min(low[group], other.low[group]);
    high[group] = std::max(high[group], other.high[group]);
  }
}

Ranges measure_ranges(const Context& context, const Tensor& x, const Grouping& grouping) {
  const auto scan = [&](int64_t begin, int64_t end, Ranges& into) {
    grouping.for_each_run(begin, end, [&](const GroupRun& run) {
      context.kernels.widen_range(x.data<float>() + run.first, run.count, run.per_element,
                                  &into.low[run.group], &into.high[run.group]);
    });
  };
  Ranges ranges(grouping.groups());
  if (grouping.granularity().axis == 0) {
    // Each channel is one slab of memory, so threads that take whole channels share no group.
    const int64_t slab = x.shape().count(1, x.rank());
    context.pool.for_ranges(grouping.channels(), slab, [&](int64_t begin, int64_t end) {
      scan(begin * slab, end * slab, ranges);
    });
  } else {
    std::mutex mutex;
    context.pool.for_ranges(x.count(), 1, [&](int64_t begin, int64_t end) {
      Ranges part(grouping.groups());
      scan(begin, end, part);
      const std::lock_guard lock(mutex);
      ranges.widen(part);
    });
  }
  if (std::ranges::any_of(ranges.low, [](float low) { return std::isnan(low); })) {
    refuse_non_finite(x, "x");
  }
  return ranges;
}

}  // namespace samebits
