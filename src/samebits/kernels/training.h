// The loops that only training needs.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

// The lanes of mix_bits in train/noise.h.
inline I32 mix_lanes(I32 x) {
  x = (x ^ shift_right(x, splat(16))) * splat(static_cast<int32_t>(kFirstMixer));
  x = (x ^ shift_right(x, splat(13))) * splat(static_cast<int32_t>(kSecondMixer));
  return x ^ shift_right(x, splat(16));
}

inline void dither(const float* input, int64_t count, float factor, NoiseKey key, float* output) {
  static constexpr int32_t kLaneNumbers[kLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                   8, 9, 10, 11, 12, 13, 14, 15};
  I32 counters = load(kLaneNumbers) + splat(static_cast<int32_t>(key.counter));
  const I32 salt = splat(static_cast<int32_t>(key.salt));
  for_each_vector(count, [&](auto at) {
    const I32 top_24_bits = shift_right(mix_lanes(mix_lanes(counters) + salt), splat(8));
    const F32 noise = to_float(top_24_bits) * splat(0x1p-24F) - splat(0.5F);
    at.write(output, at.read(input) * splat(factor) + noise);
    counters = counters + splat(int32_t{kLanes});
  });
}

inline void add_scaled_sums(const int32_t* sums, int64_t count, float row_scale,
                            const float* scales, float* output) {
  for_each_vector(count, [=](auto at) {
    at.write(output,
             fma(to_float(at.read(sums)), splat(row_scale) * at.read(scales), at.read(output)));
  });
}

// Sixteen rows at a time, so that whole cache lines are written.
inline void transpose_floats(StridedRows input, int64_t rows, int64_t columns, float* output,
                             int64_t output_stride) {
  constexpr int64_t kSide = 8;
  const int64_t whole_rows = rows / (2 * kSide) * (2 * kSide);
  const int64_t whole_columns = columns / kSide * kSide;
  for (int64_t row = 0; row < whole_rows; row += 2 * kSide) {
    for (int64_t column = 0; column < whole_columns; column += kSide) {
      const float* from = input.data + row * input.stride + column;
      float* to = output + column * output_stride + row;
      transpose_8x8(from, input.stride, to, output_stride);
      transpose_8x8(from + kSide * input.stride, input.stride, to + kSide, output_stride);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      output[column * output_stride + row] = input.data[row * input.stride + column];
    }
  }
}

}  // namespace samebits::SAMEBITS_ISA
