// Quantizes rows of activations, each by its own range.
#pragma once
#include "samebits/kernels/quantize.h"

namespace samebits::SAMEBITS_ISA {

inline RowQuantization row_parameters(float low, float high, RowScaling scaling) {
  constexpr float kTop = UINT8_MAX;
  const bool is_affine = scaling == RowScaling::kAffine;
  // A NaN in `low` reaches the scale either way.
  const float exact = is_affine ? (high - low) / kTop : (high > -low ? high : -low) / (kTop / 2);
  const float scale = exact < kSmallestScale ? 1 : exact;
  const float zero_point =
      is_affine ? reduce_max(clamp(round(splat(-low / scale)), splat(0.0F), splat(kTop)))
                : kCodeOffset;
  return {scale, static_cast<int32_t>(zero_point)};
}

// `read(input, at)` gives the values to quantize, and 0 past the row's end.
template <typename Read>
[[gnu::flatten]] void quantize_rows_of(const DynamicRows job, Read read) {
  // A row's codes are made after the next row's range, which hides the wait for its divisions.
  for (int64_t row = 0; row <= job.rows; ++row) {
    if (row < job.rows) {
      const float* input = job.input + row * job.input_stride;
      LaneRanges ranges;
      for_each_bundle(0, job.count, [&](auto at) { ranges.widen(read(input, at)); });
      job.parameters[row] = row_parameters(ranges.low(), ranges.high(), job.scaling);
    }
    if (row == 0) {
      continue;
    }
    const float* input = job.input + (row - 1) * job.input_stride;
    uint8_t* codes = job.codes + (row - 1) * job.code_stride;
    const auto [scale, zero_point] = job.parameters[row - 1];
    const Requantize convert({static_cast<float>(zero_point), 0, UINT8_MAX});
    const F32 inverse = splat(1 / scale);
    convert.store_run(job.count, inverse, codes, [&](auto at) { return read(input, at); });
  }
}

inline void quantize_rows(const DynamicRows& job) {
  if (job.shift == nullptr && job.gain == nullptr) {
    return quantize_rows_of(job, [](const float* input, auto at) { return at.read(input); });
  }
  if (job.shift != nullptr && job.gain != nullptr) {
    return quantize_rows_of(job, [shift = job.shift, gain = job.gain](const float* input, auto at) {
      return (at.read(input) - at.read(shift)) * at.read(gain);
    });
  }
  quantize_rows_of(job, [shift = job.shift, gain = job.gain](const float* input, auto at) {
    return gain != nullptr ? at.read(input) * at.read(gain) : at.read(input) - at.read(shift);
  });
}

inline RowQuantization quantize_row(const float* input, int64_t count, RowScaling scaling,
                                    uint8_t* codes) {
  RowQuantization parameters{};
  quantize_rows({input, 0, 1, count, nullptr, nullptr, scaling, codes, 0, &parameters});
  return parameters;
}

}  // namespace samebits::SAMEBITS_ISA
