#include "samebits/calib/calibrate.h"

#include "samebits/base/float_mode.h"
#include "samebits/ops/quantize.h"

namespace samebits {

Calibration::Calibration(const Shape& parameter_shape)
    : low(DType::kFloat32, parameter_shape),
      high(DType::kFloat32, parameter_shape),
      scale(DType::kFloat32, parameter_shape),
      zero_point(DType::kInt32, parameter_shape) {}

void Calibration::fill(int64_t group, const CalibrationMethod& method, const Format& type,
                       const Ranges& ranges, const Summary& summary, float min_scale) {
  const ClipRange range = method.choose(
      {std::min(0.0F, ranges.low[group]), std::max(0.0F, ranges.high[group]), summary, type});
  const ScaleAndZero parameters = parameters_for(range, type, min_scale);
  low.data<float>()[group] = range.low;
  high.data<float>()[group] = range.high;
  scale.data<float>()[group] = parameters.scale;
  zero_point.data<int32_t>()[group] = static_cast<int32_t>(parameters.zero_point);
}

QTensor quantize(const Context& context, const Tensor& x, const Format& type,
                 const Granularity& granularity, std::string_view calibration) {
  const StandardFloatMode mode;
  const CalibrationMethod method(calibration);
  const Tensor input = as_float32(context, x, "x");
  const Grouping grouping(input.shape(), granularity);
  const Ranges ranges = measure_ranges(context, input, grouping);
  Calibration result(grouping.parameter_shape());
  summarize(context, input, grouping, method.needs(), [&](int64_t group, const Summary& summary) {
    result.fill(group, method, type, ranges, summary);
  });
  return quantize(context, input, Quantization(type, grouping, result.scale, result.zero_point));
}

}  // namespace samebits
