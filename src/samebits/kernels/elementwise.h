// Functions of one or two elements.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/math.h"

namespace samebits::SAMEBITS_ISA {

// Calls body(f) with the vector function that `function` names, so that the choice is made outside
// the loop.
template <typename Body>
void with_unary(Unary function, Body body) {
  switch (function) {
    case Unary::kIdentity:
      return body([](F32 x) { return x; });
    case Unary::kRelu:
      return body([](F32 x) { return relu(x); });
    case Unary::kGelu:
      return body([](F32 x) { return gelu(x); });
    case Unary::kGeluTanh:
      return body([](F32 x) { return gelu_tanh(x); });
    case Unary::kTanh:
      return body([](F32 x) { return tanh(x); });
    case Unary::kSigmoid:
      return body([](F32 x) { return sigmoid(x); });
    case Unary::kExp:
      return body([](F32 x) { return exp(x); });
    case Unary::kErf:
      return body([](F32 x) { return erf(x); });
    case Unary::kSqrt:
      return body([](F32 x) { return sqrt(x); });
    case Unary::kHardSwish:
      return body([](F32 x) {
        return x * clamp(x * splat(1.0F / 6) + splat(0.5F), splat(0.0F), splat(1.0F));
      });
    case Unary::kSilu:
      return body([](F32 x) { return x * sigmoid(x); });
    case Unary::kCoarseGelu:
      return body([](F32 x) { return coarse_gelu(x); });
  }
}

[[gnu::flatten, gnu::noinline]] inline void unary(Unary function, const float* input, int64_t count,
                                                  float* output) {
  with_unary(function, [=](auto apply) {
    for_each_vector_from(0, count, [=](auto at) { at.write(output, apply(at.read(input))); });
  });
}

// A NaN on either side wins.
// NOLINTBEGIN(misc-redundant-expression)
inline F32 maximum(F32 a, F32 b) { return select(a == a, max(a, b), a); }
inline F32 minimum(F32 a, F32 b) { return select(a == a, min(a, b), a); }
// NOLINTEND(misc-redundant-expression)

inline void binary(Binary function, const float* a, int64_t a_step, const float* b, int64_t b_step,
                   int64_t count, float* output) {
  const auto run = [=](auto apply) {
    for_each_vector(count, [=](auto at) {
      at.write(output,
               apply(a_step == 0 ? splat(*a) : at.read(a), b_step == 0 ? splat(*b) : at.read(b)));
    });
  };
  switch (function) {
    case Binary::kAdd:
      return run([](F32 x, F32 y) { return x + y; });
    case Binary::kSub:
      return run([](F32 x, F32 y) { return x - y; });
    case Binary::kMul:
      return run([](F32 x, F32 y) { return x * y; });
    case Binary::kDiv:
      return run([](F32 x, F32 y) { return x / y; });
    case Binary::kMax:
      return run([](F32 x, F32 y) { return maximum(x, y); });
    case Binary::kMin:
      return run([](F32 x, F32 y) { return minimum(x, y); });
  }
}

inline void rotate(const float* x, const float* cosines, const float* sines, int64_t half,
                   float* output) {
  for_each_vector(half, [=](auto at) {
    const F32 first = at.read(x);
    const F32 second = at.read(x + half);
    at.write(output, first * at.read(cosines) - second * at.read(sines));
    at.write(output + half, second * at.read(cosines + half) + first * at.read(sines + half));
  });
}

}  // namespace samebits::SAMEBITS_ISA
