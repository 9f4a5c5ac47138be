#include "samebits/quantize/weights.h"

#include <algorithm>
#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/base/half.h"
#include "samebits/calib/calibrate.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

// The search tries the largest magnitude at this many places, in steps around the code -8.
constexpr int kPlaces = 13;
constexpr float kFirstPlace = 6.8F;
constexpr float kPlaceStep = 0.2F;
constexpr float kSmallestHalf = 0x1p-24F;

float as_half(float scale) {
  const float rounded = float_from_half(half_from_float(scale));
  if (!std::isfinite(rounded)) {
    throw ValueError("a scale of ", scale, " is beyond float16");
  }
  return rounded == 0 ? kSmallestHalf : rounded;
}

// Each candidate is judged after a least-squares step, as that is what would be kept.
float searched_int4_scale(const Kernels& kernels, std::span<const float> group) {
  constexpr float kMiddle = 8;
  constexpr float kTop = 15;
  const float extreme = *std::max_element(
      group.begin(), group.end(), [](float a, float b) { return std::abs(a) < std::abs(b); });
  if (std::abs(extreme) < kSmallestHalf) {
    return kSmallestHalf;
  }
  const auto count = static_cast<float>(group.size());
  float best = 0;
  float least = INFINITY;
  for (int place = 0; place < kPlaces; ++place) {
    const float scale = -extreme / (kFirstPlace + kPlaceStep * static_cast<float>(place));
    const GridFit fit = kernels.fit_grid(group.data(), std::ssize(group),
                                         {scale, -kMiddle * scale, 1 / scale, kTop});
    const float squares = fit.code_squares - 2 * kMiddle * fit.codes + kMiddle * kMiddle * count;
    const float products = fit.products - kMiddle * fit.errors;
    const float error = fit.error_squares - products * products / squares;
    if (place == 0 || error < least) {
      least = error;
      best = scale + products / squares;
    }
  }
  return best;
}

}  // namespace

WeightGrids choose_grids(const Context& context, const Tensor& rows, const LayerChoice& choice) {
  const bool is_int4 = choice.weight_bits == 4;
  const bool is_searched = is_int4 && choice.weight_method == CalibrationMethod("mse");
  const Format& type = format_named(is_int4 ? "int4" : "int8");
  const int64_t columns = rows.shape()[1];
  const int64_t tile_size = choice.tile_size > 0 ? choice.tile_size : columns;
  const QTensor q = quantize(context, rows, type, {0, tile_size},
                             is_searched ? "absmax" : choice.weight_method.text());
  WeightGrids grids{&type, tile_size, q.scale().clone(),
                    cast(context.pool, q.zero_point(), DType::kInt8)};
  context.pool.for_ranges(is_int4 ? rows.shape()[0] : 0, columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < columns; column += tile_size) {
        const std::span group(rows.data<float>() + row * columns + column,
                              std::min(tile_size, columns - column));
        float& scale = grids.scale.data<float>()[grids.index(row, column)];
        scale = as_half(is_searched ? searched_int4_scale(context.kernels, group) : scale);
      }
    }
  });
  return grids;
}

Tensor nearest_codes(const Context& context, const Tensor& rows, const WeightGrids& grids) {
  const int64_t columns = rows.shape()[1];
  Tensor codes(DType::kInt8, rows.shape());
  context.pool.for_ranges(rows.shape()[0], columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < columns; column += grids.tile_size) {
        const int64_t at = row * columns + column;
        const float inverse = 1 / grids.scale.data<float>()[grids.index(row, column)];
        const float zero_point = grids.zero_point.data<int8_t>()[grids.index(row, column)];
        context.kernels.quantize({rows.data<float>() + at,
                                  std::min(grids.tile_size, columns - column),
                                  {&inverse, &zero_point, false},
                                  false,
                                  static_cast<float>(grids.type->lowest),
                                  static_cast<float>(grids.type->highest),
                                  CodeType::kInt8,
                                  codes.data() + at});
      }
    }
  });
  return codes;
}

std::vector<double> mean_errors(const Context& context, const Tensor& rows, const Tensor& codes,
                                const WeightGrids& grids,
                                FunctionRef<float(int64_t, int64_t)> mean_of) {
  const int64_t columns = rows.shape()[1];
  std::vector<double> sums(rows.shape()[0]);
  context.pool.for_ranges(rows.shape()[0], columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        const int64_t group = grids.index(row, column);
        const int code =
            codes.data<int8_t>()[row * columns + column] - grids.zero_point.data<int8_t>()[group];
        const float kept = static_cast<float>(code) * grids.scale.data<float>()[group];
        sums[row] += (rows.data<float>()[row * columns + column] - kept) * mean_of(row, column);
      }
    }
  });
  return sums;
}

}  // namespace samebits
