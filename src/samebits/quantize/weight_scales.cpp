#include "samebits/quantize/weight_scales.h"

#include <algorithm>
#include <cmath>

#include "samebits/base/half.h"
#include "samebits/calib/calibrate.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/strided.h"
#include "samebits/quantize/block_scales.h"

namespace samebits {

namespace {

// The search puts a group's extreme weight at this many places around the lowest code.
constexpr int kPlaces = 13;
constexpr double kFarthestPlace = 1.2;
constexpr float kPlaceStep = 0.2F;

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

// In float32, before any factor.
Quantization exact_scales(const Context& context, const Tensor& rows,
                          const ScaleSettings& settings) {
  const Rule& rule = settings.rule;
  const Format& format = *rule.weight_format;
  const bool is_searched = format.group_size > 0 && rule.weight_method == CalibrationMethod("mse");
  const int64_t tile_size = rule.tile_size > 0 ? rule.tile_size : rows.shape()[1];
  const Quantization calibrated = calibrate(
      context, rows, format, {0, tile_size},
      is_searched ? CalibrationMethod("absmax") : rule.weight_method, settings.tensor_bound);
  Tensor scales = calibrated.scale();
  for_each_index(context.pool, is_searched ? scales.count() : 0, tile_size, [&](int64_t at) {
    const GroupElements group = calibrated.grouping().elements_of(at);
    scales.data<float>()[at] = searched_scale(
        context.kernels, format, std::span(rows.data<float>() + group.first, group.run_length));
  });
  return Quantization::as_stored(format, calibrated.grouping(), scales, calibrated.zero_point(),
                                 calibrated.tensor_scale());
}

Quantization stored_scales(const Context& context, const Quantization& found, float factor,
                           std::span<const float> least_scales) {
  const Format& format = found.format();
  const Tensor zero_points = cast(context.pool, found.zero_point(), format.unpacked);
  if (format.scale_table != nullptr) {
    return Quantization::as_stored(format, found.grouping(), found.scale(), zero_points,
                                   found.tensor_scale());
  }
  Tensor exact(DType::kFloat32, found.scale().shape());
  auto* scales = exact.data<float>();
  context.kernels.binary(Binary::kMul, found.scale().data<float>(), 1, &factor, 0, exact.count(),
                         scales);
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
  return Quantization::as_stored(format, found.grouping(),
                                 cast(context.pool, exact, format.scale_dtype), zero_points);
}

float factor_with_least(FunctionRef<double(float)> loss_with) {
  constexpr float kStep = 1.05F;
  constexpr int kMostSteps = 8;
  float best = 1;
  double least = loss_with(best);
  for (const float step : {kStep, 1 / kStep}) {
    for (int taken = 0; taken < kMostSteps && (taken > 0 || best == 1); ++taken) {
      const double loss = loss_with(best * step);
      if (!(loss < least)) {
        break;
      }
      least = loss;
      best *= step;
    }
  }
  return best;
}

}  // namespace

Quantization choose_scales(const Context& context, const Tensor& rows,
                           const ScaleSettings& settings, std::span<const float> least_scales) {
  return stored_scales(context, exact_scales(context, rows, settings), settings.factor,
                       least_scales);
}

float search_scale_factor(const Context& context, const Gptq& gptq, const Tensor& rows,
                          const ScaleSettings& settings) {
  const Format& format = *settings.rule.weight_format;
  if (format.scale_table != nullptr || !format.is_packed()) {
    return 1;
  }
  if (format.blocks != nullptr) {
    const BlockScales exact(context, rows, format, gptq.importance());
    return factor_with_least([&](float factor) {
      return gptq.loss(context, rows, quantization_of(exact.rounded(factor)));
    });
  }
  const Quantization exact = exact_scales(context, rows, settings);
  return factor_with_least([&](float factor) {
    return gptq.loss(context, rows, stored_scales(context, exact, factor, {}));
  });
}

}  // namespace samebits
