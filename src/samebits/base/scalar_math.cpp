#include "samebits/base/scalar_math.h"

#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

namespace samebits {

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr int kLogTerms = 11;
constexpr int kExpTerms = 14;
constexpr double kExpLimit = 750;
constexpr double kMaxRepeatedExponent = 64;

double portable_exp(double x) {
  if (!(std::abs(x) < kExpLimit)) {
    return x < 0 ? 0 : x * kInfinity;
  }
  const double n = std::nearbyint(x * std::numbers::log2e);
  const double r = x - n * std::numbers::ln2;
  double series = 1;
  for (int term = kExpTerms; term >= 1; --term) {
    series = 1 + series * r / term;
  }
  return std::ldexp(series, static_cast<int>(n));
}

double whole_power(double base, int exponent) {
  double result = 1;
  for (int left = std::abs(exponent); left > 0; left /= 2) {
    result *= left % 2 == 1 ? base : 1;
    base *= base;
  }
  return exponent < 0 ? 1 / result : result;
}

}  // namespace

double portable_log(double x) {
  if (!(x > 0)) {
    return x == 0 ? -kInfinity : kNaN;
  }
  if (x == kInfinity) {
    return x;
  }
  int exponent = 0;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --exponent;
  }
  // log(m) = 2 atanh(s)
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int term = kLogTerms; term >= 0; --term) {
    series = series * (s * s) + 1.0 / (2 * term + 1);
  }
  return exponent * std::numbers::ln2 + 2 * s * series;
}

double portable_pow(double base, double exponent) {
  const bool whole = std::nearbyint(exponent) == exponent;
  if (whole && std::abs(exponent) <= kMaxRepeatedExponent) {
    return whole_power(base, static_cast<int>(exponent));
  }
  if (base < 0 && base != -kInfinity && !whole) {
    return kNaN;
  }
  const double size =
      std::abs(base) == 1 ? 1 : portable_exp(exponent * portable_log(std::abs(base)));
  const bool odd = whole && std::nearbyint(exponent / 2) != exponent / 2;
  return odd ? std::copysign(size, base) : size;
}

}  // namespace samebits
