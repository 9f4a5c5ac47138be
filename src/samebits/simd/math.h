// The elementary functions, from the same polynomials on every instruction set. The coefficients
// are weighted minimax fits, highest power first; docs/numerics.md states the errors.
#pragma once
#include "samebits/simd/bundle.h"

namespace samebits::SAMEBITS_ISA {

// `Floats` is F32 or a bundle of it.
template <typename Floats, int N>
Floats polynomial(Floats x, const float (&coefficients)[N]) {
  Floats sum = fma(splat(coefficients[0]), x, splat(coefficients[1]));
#pragma GCC unroll 16
  for (int i = 2; i < N; ++i) {
    sum = fma(sum, x, splat(coefficients[i]));
  }
  return sum;
}

// Adding this rounds a small float to an integer n, and leaves n + 127 in the low bits.
inline constexpr float kExponentShifter = 0x1.8p23F + 127;

template <typename Floats>
Floats power_of_two(Floats shifted) {
  return on_parts([](F32 x) { return from_bits(shift_left<23>(bits_of(x))); }, shifted);
}

template <typename Floats>
struct ExpParts {
  Floats fraction;
  Floats shifted;
};

template <typename Floats>
ExpParts<Floats> exp_parts(Floats x) {
  constexpr float kLog2E = 1.44269502F;
  constexpr float kLn2High = 0.693147182F;
  constexpr float kLn2Low = -1.90465421e-9F;
  constexpr float kSeries[] = {
      0.00138145592F, 0.0083687352F, 0.041668389F, 0.166665211F, 0.49999994F, 1, 1};
  const Floats shifted = fma(x, splat(kLog2E), splat(kExponentShifter));
  const Floats n = shifted - splat(kExponentShifter);
  const Floats r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  return {polynomial(r, kSeries), shifted};
}

inline constexpr float kExpIsZeroBelow = -87;

// exp for x <= 0, which needs no care for overflow.
template <typename Floats>
Floats exp_nonpositive(Floats x) {
  const auto parts = exp_parts(x);
  return select(x < splat(kExpIsZeroBelow), splat(0.0F),
                parts.fraction * power_of_two(parts.shifted));
}

// The same within 1.1e-4 of the result, for weights that are about to be rounded. It is exactly 1
// at 0, and exactly 0 from -88 down.
template <typename Floats>
Floats coarse_exp(Floats x) {
  constexpr float kLog2E = 1.44269502F;
  constexpr float kExp2[] = {0.0550090447F, 0.242210984F, 0.693282902F, 1};
  const Floats bounded = max(splat(-88.0F), x);
  const Floats shifted = fma(bounded, splat(kLog2E), splat(kExponentShifter));
  const Floats rest = fma(bounded, splat(kLog2E), splat(kExponentShifter) - shifted);
  return polynomial(rest, kExp2) * power_of_two(shifted);
}

inline F32 exp(F32 x) {
  constexpr float kOverflowed = 89;
  const auto parts = exp_parts(min(splat(kOverflowed), x));
  // 2^128 is not a float, so positive powers are applied in two steps.
  const F32 held_back = select(splat(0.0F) < x, splat(1.0F), splat(0.0F));
  const F32 result =
      parts.fraction * power_of_two(parts.shifted - held_back) * (held_back + splat(1.0F));
  return select(x < splat(kExpIsZeroBelow), splat(0.0F), result);
}

inline F32 erf(F32 x) {
  constexpr float kSaturated = 4;
  constexpr float kNearZero[] = {7.85389202e-05F, -0.00080102036F, 0.00518832915F, -0.0268538129F,
                                 0.112835854F,    -0.37612626F,    0.128379166F};
  constexpr float kLogComplement[] = {0.000185574027F, -0.00182616326F, 0.00989089161F,
                                      -0.0415006876F,  -0.84311831F,    -2.6389668F,
                                      -1.84960556F};
  const F32 one = splat(1.0F);
  const F32 t = min(splat(kSaturated), abs(x));
  const F32 near = fma(polynomial(t * t, kNearZero), t, t);
  const F32 far = one - exp_nonpositive(polynomial(t - one, kLogComplement));
  return with_sign_of(select(t < one, near, far), x);
}

inline F32 tanh(F32 x) {
  constexpr float kSeriesBelow = 0.625F;
  constexpr float kNearZero[] = {-0.00571704563F, 0.020650588F, -0.0537434965F, 0.133314908F,
                                 -0.333332837F};
  const F32 one = splat(1.0F);
  const F32 t = abs(x);
  const F32 square = t * t;
  const F32 near = fma(polynomial(square, kNearZero) * square, t, t);
  const F32 far = one - splat(2.0F) / (exp(t + t) + one);
  return with_sign_of(select(t < splat(kSeriesBelow), near, far), x);
}

inline F32 sigmoid(F32 x) {
  const F32 one = splat(1.0F);
  const F32 e = exp_nonpositive(splat(0.0F) - abs(x));
  return select(x < splat(0.0F), e, one) / (one + e);
}

// NaN stays NaN.
template <typename Floats>
Floats relu(Floats x) {
  return max(splat(0.0F), x);
}

// gelu(x) = relu(x) - |x| Q(|x|), where Q is the normal distribution's upper tail. log2 Q is nearly
// a parabola, so one short polynomial and a power of two replace erf's two branches.
template <typename Floats>
Floats gelu(Floats x) {
  constexpr float kTailEnds = 6;
  constexpr float kLog2Tail[] = {
      8.85841291e-06F, -5.76971142e-05F, -0.000406979845F, 0.00736312428F,
      -0.0526666045F,  -0.459164321F,    -1.15110886F,     -1};
  constexpr float kExp2[] = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                             0.240222424F,   0.693147004F,   1};
  const Floats size = abs(x);
  const Floats t = select(size < splat(kTailEnds), size, splat(0.0F));
  const Floats log2_tail = polynomial(t, kLog2Tail);
  const Floats shifted = log2_tail + splat(kExponentShifter);
  const Floats fraction = polynomial(log2_tail - (shifted - splat(kExponentShifter)), kExp2);
  return relu(x) - (t * power_of_two(shifted)) * fraction;
}

// The same within 2e-4, for values that are about to be rounded to 8 bits: the eighth root of Q is
// nearly a cubic.
template <typename Floats>
Floats coarse_gelu(Floats x) {
  constexpr float kTailEnds = 6;
  constexpr float kTailRoot[] = {-0.00534950383F, -0.0405627862F, 0.0866508558F, 0.916211903F};
  const Floats negative =
      on_parts([](F32 y) { return from_bits(bits_of(y) | splat(INT32_MIN)); }, x);
  const Floats t = max(negative, splat(-kTailEnds));
  Floats tail = polynomial(t, kTailRoot);
  tail = tail * tail;
  tail = tail * tail;
  return fma(tail * tail, t, relu(x));
}

// The tanh approximation, as x sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)).
inline F32 gelu_tanh(F32 x) {
  constexpr float kInner[] = {0.0713548139F, 1.59576917F};
  return x * sigmoid(x * polynomial(x * x, kInner));
}

}  // namespace samebits::SAMEBITS_ISA
