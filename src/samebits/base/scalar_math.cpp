#include "samebits/base/scalar_math.h"

#include <array>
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
constexpr int kSineTerms = 7;

// Coefficient i is that of x^i.
template <size_t N>
double horner(const std::array<double, N>& coefficients, double x) {
  double sum = 0;
  for (size_t term = N; term-- > 0;) {
    sum = sum * x + coefficients[term];
  }
  return sum;
}

// log((1 + s) / (1 - s)), for a quotient between sqrt(1/2) and sqrt(2).
double twice_atanh(double s) {
  static constexpr auto kSeries = [] {
    std::array<double, kLogTerms + 1> series{};
    for (int term = 0; term <= kLogTerms; ++term) {
      series[term] = 1.0 / (2 * term + 1);
    }
    return series;
  }();
  return 2 * s * horner(kSeries, s * s);
}

// The Taylor coefficients, in x^2, of cos(x) if `power` is 0, and of sin(x) / x if it is 1.
constexpr std::array<double, kSineTerms> alternating_series(int power) {
  std::array<double, kSineTerms> series{1};
  for (int term = 1; term < kSineTerms; ++term) {
    power += 2;
    series[term] = -series[term - 1] / (power * (power - 1));
  }
  return series;
}

struct Angle {
  int quarter_turns;
  // Between -pi / 4 and pi / 4.
  double rest;
};

// Splits x >= 0 into quarter turns and a rest, by multiplying it by 2 / pi in integers. Only 128
// bits of 2 / pi matter at x's exponent, because the higher bits add whole turns.
Angle reduce_angle(float x) {
  constexpr int kDigits = std::numeric_limits<float>::digits;
  constexpr int kWord = 64;
  constexpr int kFractionBits = 126;
  // The first 256 bits after the point of 2 / pi, lowest word first, and then the whole part.
  constexpr std::array<uint64_t, 5> kTwoOverPi{0xFE5163ABDEBBC561, 0xDB6295993C439041,
                                               0xFC2757D1F534DDC0, 0xA2F9836E4E441529, 0};
  if (x < std::numbers::pi / 4) {
    return {0, x};
  }
  int exponent = 0;
  const auto mantissa = static_cast<uint64_t>(std::frexp(x, &exponent) * (1 << kDigits));
  const int dropped = 4 * kWord - kFractionBits - (exponent - kDigits);
  const auto word_from = [&](int bit) {
    const __uint128_t pair =
        (__uint128_t{kTwoOverPi[bit / kWord + 1]} << kWord) | kTwoOverPi[bit / kWord];
    return static_cast<uint64_t>(pair >> (bit % kWord));
  };
  const __uint128_t turns =
      ((__uint128_t{word_from(dropped + kWord)} << kWord) | word_from(dropped)) * mantissa;
  const auto fraction = static_cast<int64_t>(turns >> (kFractionBits - kWord));
  return {static_cast<int>(turns >> kFractionBits) + (fraction < 0 ? 1 : 0),
          static_cast<double>(fraction) * (std::numbers::pi / 2 * 0x1p-64)};
}

double sine_of(const Angle& angle) {
  static constexpr auto kCosine = alternating_series(0);
  static constexpr auto kSine = alternating_series(1);
  const int quadrant = angle.quarter_turns % 4;
  const double square = angle.rest * angle.rest;
  const double value =
      quadrant % 2 == 0 ? angle.rest * horner(kSine, square) : horner(kCosine, square);
  return quadrant < 2 ? value : -value;
}

// sin(x + quarter_turns pi / 2), for x >= 0.
double shifted_sine(float x, int quarter_turns) {
  if (!std::isfinite(x)) {
    return kNaN;
  }
  const Angle angle = reduce_angle(x);
  return sine_of({angle.quarter_turns + quarter_turns, angle.rest});
}

// For |x| <= 1. Halving the angle twice makes the series short.
double small_atan(double x) {
  constexpr int kTerms = 10;
  for (int halving = 0; halving < 2; ++halving) {
    x /= 1 + std::sqrt(1 + x * x);
  }
  double series = 0;
  for (int term = kTerms; term-- > 0;) {
    series = 1.0 / (2 * term + 1) - series * x * x;
  }
  return 4 * x * series;
}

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
  return exponent * std::numbers::ln2 + twice_atanh((mantissa - 1) / (mantissa + 1));
}

double portable_log1p(double x) {
  constexpr double kSeriesBelow = 0.25;
  return std::abs(x) < kSeriesBelow ? twice_atanh(x / (2 + x)) : portable_log(1 + x);
}

double portable_sin(float x) { return shifted_sine(std::abs(x), std::signbit(x) ? 2 : 0); }

double portable_cos(float x) { return shifted_sine(std::abs(x), 1); }

double portable_sin_of_turn(int64_t part, int64_t whole) {
  const int64_t quarters = (4 * part + whole / 2) / whole;
  const double rest = static_cast<double>(4 * part - quarters * whole) / static_cast<double>(whole);
  return sine_of({static_cast<int>(quarters % 4), rest * (std::numbers::pi / 2)});
}

double portable_tan(float x) { return portable_sin(x) / portable_cos(x); }

double portable_atan(double x) {
  return std::abs(x) <= 1 ? small_atan(x)
                          : std::copysign(std::numbers::pi / 2, x) - small_atan(1 / x);
}

double portable_asin(double x) { return portable_atan(x / std::sqrt((1 - x) * (1 + x))); }

double portable_acos(double x) { return 2 * portable_atan(std::sqrt((1 - x) / (1 + x))); }

double portable_sinh(double x) {
  constexpr double kLinearBelow = 0x1p-14;
  return std::abs(x) < kLinearBelow ? x : (portable_exp(x) - portable_exp(-x)) / 2;
}

double portable_cosh(double x) { return (portable_exp(x) + portable_exp(-x)) / 2; }

double portable_asinh(double x) {
  const double size = std::abs(x);
  const double root = std::sqrt(1 + x * x);
  return std::copysign(
      size > 1 ? portable_log(size + root) : portable_log1p(size + x * x / (1 + root)), x);
}

double portable_acosh(double x) { return portable_log(x + std::sqrt(x - 1) * std::sqrt(x + 1)); }

double portable_atanh(double x) { return (portable_log1p(x) - portable_log1p(-x)) / 2; }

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
