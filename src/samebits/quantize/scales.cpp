#include "samebits/quantize/scales.h"

#include <algorithm>
#include <cmath>

#include "samebits/ops/cast.h"

namespace samebits {

namespace {

// The search puts a group's extreme weight at this many places around the lowest code.
constexpr int kPlaces = 13;
constexpr double kFarthestPlace = 1.2;
constexpr float kPlaceStep = 0.2F;
constexpr float kSmallestHalf = 0x1p-24F;

// Each candidate scale is refitted by least squares, and the one with the least error is kept.
float searched_scale(const Kernels& kernels, const Format& format, std::span<const float> group) {
  // The kernel counts codes from 0 to `top`, and `middle` stands for the value 0.
  const auto top = static_cast<float>(format.highest - format.lowest);
  const float middle = (top + 1) / 2;
  const auto first_place = static_cast<float>(middle - kFarthestPlace);
  const float extreme = *std::max_element(
      group.begin(), group.end(), [](float a, float b) { return std::abs(a) < std::abs(b); });
  if (std::abs(extreme) < kSmallestHalf) {
    return kSmallestHalf;
  }
  const auto count = static_cast<float>(group.size());
  float best = 0;
  float least = INFINITY;
  for (int place = 0; place < kPlaces; ++place) {
    const float scale = -extreme / (first_place + kPlaceStep * static_cast<float>(place));
    const GridFit fit =
        kernels.fit_grid(group.data(), std::ssize(group), {scale, -middle * scale, 1 / scale, top});
    const float squares = fit.code_squares - 2 * middle * fit.codes + middle * middle * count;
    const float products = fit.products - middle * fit.errors;
    const float error = fit.error_squares - products * products / squares;
    if (place == 0 || error < least) {
      least = error;
      best = scale + products / squares;
    }
  }
  return best;
}

}  // namespace

Quantization choose_scales(const Context& context, const Tensor& rows, const Rule& rule,
                           std::span<const float> least_scales) {
  const Format& format = *rule.weight_format;
  const bool is_searched = format.group_size > 0 && rule.weight_method == CalibrationMethod("mse");
  const int64_t tile_size = rule.tile_size > 0 ? rule.tile_size : rows.shape()[1];
  const QTensor calibrated = quantize(context, rows, format, {0, tile_size},
                                      is_searched ? "absmax" : rule.weight_method.text());
  Tensor exact = calibrated.scale().clone();
  auto* scales = exact.data<float>();
  context.pool.for_ranges(is_searched ? exact.count() : 0, tile_size, [&](int64_t at, int64_t end) {
    for (; at < end; ++at) {
      const GroupElements group = calibrated.grouping().elements_of(at);
      scales[at] = searched_scale(context.kernels, format,
                                  std::span(rows.data<float>() + group.first, group.run_length));
    }
  });
  std::transform(least_scales.begin(), least_scales.end(), scales, scales,
                 [](float least, float scale) { return std::max(scale, least); });
  const Tensor rounded =
      cast(context.pool, cast(context.pool, exact, format.scale_dtype), DType::kFloat32);
  for (int64_t at = 0; at < exact.count(); ++at) {
    if (!std::isfinite(rounded.data<float>()[at])) {
      throw ValueError("a scale of ", scales[at], " is beyond ", format.scale_dtype);
    }
    scales[at] = rounded.data<float>()[at] == 0 ? kSmallestHalf : scales[at];
  }
  return Quantization::as_stored(format, calibrated.grouping(),
                                 cast(context.pool, exact, format.scale_dtype),
                                 cast(context.pool, calibrated.zero_point(), format.unpacked));
}

}  // namespace samebits
