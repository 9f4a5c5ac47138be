// Arithmetic on sizes. Sizes come from files, so a product that overflows is an error, not a wrap.
#pragma once
#include <cstdint>

#include "samebits/base/error.h"

namespace samebits {

inline int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) {
    throw ValueError("the size ", a, " x ", b, " does not fit in 64 bits");
  }
  return product;
}

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) {
    throw ValueError("the size ", a, " + ", b, " does not fit in 64 bits");
  }
  return sum;
}

// For a >= 0 and b > 0.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }

constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace samebits
