#include "samebits/calib/calibrate.h"

#include "samebits/base/float_mode.h"
#include "samebits/calib/table_scales.h"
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

Quantization calibrate(const Context& context, const Tensor& x, const Format& type,
                       const Granularity& granularity, const CalibrationMethod& method,
                       std::optional<float> tensor_bound) {
  const StandardFloatMode mode;
  const Grouping grouping(x.shape(), granularity);
  check_grouping(type, grouping);
  const Ranges ranges = measure_ranges(context, x, grouping);
  check_method_suits(method, type, "calibration");
  Calibration result(grouping.parameter_shape());
  summarize(context, x, grouping, method.needs(), [&](int64_t group, const Summary& summary) {
    result.fill(group, method, type, ranges, summary);
  });
  if (type.is_integer()) {
    return {type, grouping, result.scale, result.zero_point};
  }
  return type.is_trellis() ? trellis_scales(context, x, type, grouping, result.high)
                           : table_scales(type, grouping, result.high, tensor_bound);
}

QTensor quantize(const Context& context, const Tensor& x, const Format& type,
                 const Granularity& granularity, std::string_view calibration) {
  const CalibrationMethod method(calibration);
  const Tensor input = as_float32(context, x, "x");
  // Some formats have only one way to group a matrix, which then need not be spelled out.
  Granularity own = granularity;
  if (!own.axis && x.rank() == 2 && (type.is_trellis() || type.scale_table != nullptr)) {
    own.axis = 0;
  }
  if (!own.tile_size && type.scale_table != nullptr) {
    own.tile_size = type.group_size;
  }
  return quantize(context, input, calibrate(context, input, type, own, method));
}

}  // namespace samebits
