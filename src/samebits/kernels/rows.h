// Reductions along a row. Element i goes to lane i mod 16 and the lanes meet in a halving tree, so
// zeros before or after a row do not change its sum.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/math.h"

namespace samebits::SAMEBITS_ISA {

inline float sum(const float* input, int64_t count) {
  F32 total = splat(0.0F);
  for_each_vector(count, [&](auto at) { total = total + at.read(input); });
  return reduce_add(total);
}

// output = exp(input - largest); returns the sum.
[[gnu::flatten]] inline float exponentiate(const float* input, int64_t count, float largest,
                                           float* output) {
  F32 total = splat(0.0F);
  for_each_vector(count, [&](auto at) {
    const F32 e = exp_nonpositive(at.read(input, -kInfinity) - splat(largest));
    at.write(output, e);
    total = total + e;
  });
  return reduce_add(total);
}

inline void softmax(const float* input, int64_t count, float* output) {
  F32 largest = splat(-kInfinity);
  for_each_vector(count, [&](auto at) { largest = max(at.read(input, -kInfinity), largest); });
  const F32 inverse = splat(1 / exponentiate(input, count, reduce_max(largest), output));
  for_each_vector(count, [&](auto at) { at.write(output, at.read(output) * inverse); });
}

inline void layer_norm(const float* input, int64_t count, const float* gain, const float* bias,
                       float epsilon, float* output) {
  const auto size = static_cast<float>(count);
  const float mean = sum(input, count) / size;
  F32 squares = splat(0.0F);
  for_each_vector(count, [&](auto at) {
    const F32 centred = at.read(input, mean) - splat(mean);
    squares = fma(centred, centred, squares);
  });
  const F32 inverse = splat(1 / __builtin_sqrtf(reduce_add(squares) / size + epsilon));
  for_each_vector(count, [&](auto at) {
    const F32 shift = bias != nullptr ? at.read(bias) : splat(0.0F);
    at.write(output, fma((at.read(input) - splat(mean)) * inverse, at.read(gain), shift));
  });
}

inline void rms_norm(const float* input, int64_t count, const float* gain, float epsilon,
                     float* output) {
  F32 squares = splat(0.0F);
  for_each_vector(count, [&](auto at) { squares = fma(at.read(input), at.read(input), squares); });
  const F32 inverse =
      splat(1 / __builtin_sqrtf(reduce_add(squares) / static_cast<float>(count) + epsilon));
  for_each_vector(count, [&](auto at) {
    const F32 scaled = at.read(input) * inverse;
    at.write(output, gain != nullptr ? scaled * at.read(gain) : scaled);
  });
}

}  // namespace samebits::SAMEBITS_ISA
