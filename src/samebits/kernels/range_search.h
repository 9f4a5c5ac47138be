// The inner loops of the searches for a row's range.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

// To the nearest float16, ties to even, by adding a number whose last bit is the half's last.
inline F32 round_to_half(F32 x) {
  constexpr int32_t kExponentBits = 0x7F800000;
  constexpr float kSmallestNormal = 0x1p-14F;
  constexpr float kOverflows = 65520;
  const F32 size = abs(x);
  const F32 shifter =
      max(from_bits(bits_of(size) & splat(kExponentBits)), splat(kSmallestNormal)) * splat(0x1p13F);
  return with_sign_of(select(size < splat(kOverflows), size + shifter - shifter, splat(kInfinity)),
                      x);
}

// A candidate range in each lane, so that every sum runs left to right as PyTorch's does.
inline void range_costs(const float* input, int64_t count, bool interleaved, const float* lows,
                        const float* highs, float top_code, float* costs) {
  const F32 zero = splat(0.0F);
  const F32 one = splat(1.0F);
  const F32 top = splat(top_code);
  const F32 bias = round_to_half(load(lows));
  const F32 scale = select(load(highs) == bias, one, round_to_half((load(highs) - bias) / top));
  const F32 inverse = select(scale == zero, one, one / scale);
  F32 total = zero;
  for (int64_t i = 0; i < count; ++i) {
    const F32 x = interleaved ? load(input + i * kLanes) : splat(input[i]);
    const F32 error = x - (clamp(round((x - bias) * inverse), zero, top) * scale + bias);
    total = total + error * error;
  }
  store(costs, sqrt(total));
}

inline GridFit fit_grid(const float* input, int64_t count, const RowGrid& grid) {
  const F32 zero = splat(0.0F);
  const F32 bias = splat(grid.bias);
  F32 codes = zero;
  F32 code_squares = zero;
  F32 errors = zero;
  F32 error_squares = zero;
  F32 products = zero;
  for_each_vector(count, [&](auto at) {
    // A lane past the end holds the bias, whose code and error are both 0.
    const F32 x = at.read(input, grid.bias);
    const F32 code = clamp(round((x - bias) * splat(grid.inverse)), zero, splat(grid.top_code));
    const F32 error = x - fma(code, splat(grid.scale), bias);
    codes = codes + code;
    code_squares = fma(code, code, code_squares);
    errors = errors + error;
    error_squares = fma(error, error, error_squares);
    products = fma(code, error, products);
  });
  return {reduce_add(codes), reduce_add(code_squares), reduce_add(errors),
          reduce_add(error_squares), reduce_add(products)};
}

}  // namespace samebits::SAMEBITS_ISA
