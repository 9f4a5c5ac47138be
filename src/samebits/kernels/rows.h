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
  for_each_bundle(0, count, [&](auto at) {
    const auto powers = exp_nonpositive(at.read(input, -kInfinity) - splat(largest));
    at.write(output, powers);
    for_each_part(powers, [&](F32 part) { total = total + part; });
  });
  return reduce_add(total);
}

inline void softmax(const float* input, int64_t count, float* output) {
  F32 largest = splat(-kInfinity);
  for_each_vector(count, [&](auto at) { largest = max(at.read(input, -kInfinity), largest); });
  const F32 inverse = splat(1 / exponentiate(input, count, reduce_max(largest), output));
  for_each_vector(count, [&](auto at) { at.write(output, at.read(output) * inverse); });
}

// A bundle holds the same columns of several rows, whose sums need not wait for each other.
[[gnu::flatten]] inline void layer_norm(const float* input, int64_t rows, int64_t count,
                                        const float* gain, const float* bias, float epsilon,
                                        float* output) {
  const auto size = static_cast<float>(count);
  for (int64_t row = 0; row < rows; row += kBundleVectors) {
    // The last row stands in for those that are missing.
    const auto starts =
        bundle_of([=]<int Part>(Count<Part>) { return smaller(row + Part, rows - 1) * count; });
    const auto read = [&](auto at, auto fill) {
      return on_parts([=](int64_t start, float x) { return at.read(input + start, x); }, starts,
                      fill);
    };
    auto sums = bundle_of([](auto) { return splat(0.0F); });
    auto squares = sums;
    for_each_vector_from(0, count, [&](auto at) { sums = sums + read(at, 0.0F); });
    const auto means = on_parts([=](F32 x) { return reduce_add(x) / size; }, sums);
    const auto centres = on_parts([](float x) { return splat(x); }, means);
    for_each_vector_from(0, count, [&](auto at) {
      const auto centred = read(at, means) - centres;
      squares = fma(centred, centred, squares);
    });
    const auto inverses = on_parts(
        [=](F32 x) { return splat(1 / __builtin_sqrtf(reduce_add(x) / size + epsilon)); }, squares);
    for_each_vector_from(0, count, [&](auto at) {
      const auto y =
          fma((read(at, 0.0F) - centres) * inverses, at.read(gain), read_or(at, bias, 0));
      unrolled<kBundleVectors>(
          [&]<int Part>(Count<Part>) { at.write(output + starts.parts[Part], y.parts[Part]); });
    });
  }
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
