#include "samebits/calib/table_scales.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "samebits/formats/trellis.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

float usable(float scale) { return scale < kSmallestScale ? 1 : scale; }

Tensor no_zero_point() { return Tensor::zeros(DType::kInt32, {}); }

}  // namespace

void check_method_suits(const CalibrationMethod& method, const Format& format,
                        std::string_view argument) {
  const std::span<const double> numbers = method.numbers();
  const bool is_lopsided =
      method.name() == "minmax" ||
      (method.name() == "fixed" && numbers.size() == 2 && numbers[0] != -numbers[1]);
  if (format.is_trellis() && (method.name() != "absmax" || method.factor() != 1)) {
    throw ValueError(std::string(argument), " is '", method.text(), "', but ", format.name,
                     " chooses its own scales; leave it at absmax");
  }
  if (!format.is_integer() && (is_lopsided || method.name() == "mse")) {
    throw ValueError(std::string(argument), " is '", method.text(), "', which is for integers; ",
                     format.name,
                     " takes absmax, rms, percentile or a fixed range that is symmetric");
  }
}

float tensor_scale_for(const Format& format, float bound) {
  return format.has_tensor_scale
             ? usable(bound / (format.table->largest * format.scale_table->largest))
             : 1;
}

uint8_t block_scale_code(const Format& format, float bound, float tensor_scale) {
  // MX takes the largest element's exponent from the bound's, which may clip by up to a quarter.
  const float largest = format.table->largest;
  const float top = format.has_tensor_scale ? largest : std::ldexp(1.0F, std::ilogb(largest));
  const uint8_t code = format.scale_table->nearest(bound / top / tensor_scale);
  return format.scale_table->values[code] > 0 ? code : 1;
}

Quantization table_scales(const Format& format, const Grouping& grouping, const Tensor& bounds,
                          std::optional<float> tensor_bound) {
  const std::span each(bounds.data<float>(), bounds.count());
  const bool has_blocks = format.scale_table != nullptr;
  Tensor scales(has_blocks ? DType::kUInt8 : DType::kFloat32, bounds.shape());
  if (!has_blocks) {
    std::ranges::transform(each, scales.data<float>(),
                           [&](float bound) { return usable(bound / format.table->largest); });
    return {format, grouping, scales, no_zero_point()};
  }
  const float tensor_scale =
      tensor_scale_for(format, tensor_bound.value_or(each.empty() ? 0 : std::ranges::max(each)));
  std::ranges::transform(each, scales.data<uint8_t>(), [&](float bound) {
    return block_scale_code(format, bound, tensor_scale);
  });
  return {format, grouping, scales, no_zero_point(), "", tensor_scale};
}

Quantization trellis_scales(const Context& context, const Tensor& matrix, const Format& format,
                            const Grouping& grouping, const Tensor& bounds) {
  // A normal row's largest weight stays within this. One beyond it is an outlier, not to be
  // clipped.
  constexpr float kMostDeviations = 5;
  const int64_t size = matrix.shape()[1];
  Tensor scales(DType::kFloat32, bounds.shape());
  for_each_index(context.pool, scales.count(), size, [&](int64_t row) {
    double squares = 0;
    for (const float weight : std::span(matrix.data<float>() + row * size, size)) {
      squares += static_cast<double>(weight) * weight;
    }
    const auto deviation =
        static_cast<float>(std::sqrt(squares / static_cast<double>(std::max<int64_t>(size, 1))));
    // No level is sure to be 0, so a row of zeros gets the least scale, and not 1.
    scales.data<float>()[row] =
        std::clamp(std::max(deviation, bounds.data<float>()[row] / kMostDeviations) /
                       trellis_deviation(format),
                   kSmallestScale, std::ldexp(FLT_MAX, 1 - format.levels->bits));
  });
  return {format, grouping, scales, no_zero_point()};
}

}  // namespace samebits
