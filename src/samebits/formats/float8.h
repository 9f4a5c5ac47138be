// The 8-bit floats: a sign, an exponent with a bias, and a mantissa.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "samebits/formats/format.h"

namespace samebits {

template <int MantissaBits, int Bias, int Largest>
struct Float8 {
  static constexpr int kWideMantissaBits = 23;
  static constexpr int kWideBias = 127;
  static constexpr int kSign = 0x80;

  // Ties go to the even code.
  static uint8_t nearest(float x) {
    const float size = std::isnan(x) ? 0 : std::min(std::abs(x), float{Largest});
    const int exponent =
        std::max(std::bit_cast<int32_t>(size) >> kWideMantissaBits, kWideBias + 1 - Bias);
    // The last bit of this number is the format's step at that exponent, so adding it rounds.
    const int32_t anchor = (exponent + kWideMantissaBits - MantissaBits) << kWideMantissaBits;
    const int32_t steps = std::bit_cast<int32_t>(size + std::bit_cast<float>(anchor)) - anchor;
    return (((exponent - kWideBias + Bias - 1) << MantissaBits) + steps) |
           (std::signbit(x) ? kSign : 0);
  }

  // The codes beyond Largest, for infinity and NaN, are reserved.
  static constexpr std::array<float, 256> kValues = [] {
    std::array<float, 256> values{};
    for (int code = 0; code < kSign; ++code) {
      const int exponent = std::max(code >> MantissaBits, 1);
      const auto step =
          std::bit_cast<float>((kWideBias + exponent - Bias - MantissaBits) << kWideMantissaBits);
      const float value = static_cast<float>(code - ((exponent - 1) << MantissaBits)) * step;
      values[code] = value > Largest ? NAN : value;
      values[code | kSign] = value > Largest ? NAN : -value;
    }
    return values;
  }();
  static constexpr CodeTable kTable{kValues, Largest, nearest, MantissaBits};
};

using E4M3 = Float8<3, 7, 448>;
using E5M2 = Float8<2, 15, 57344>;

// Calibration takes its codes' range to be int8's.
constexpr Format float8_format(std::string_view name, std::string_view alias,
                               const CodeTable& table) {
  Format format{name, 8, DType::kInt8, INT8_MIN, INT8_MAX, &table};
  format.alias = alias;
  return format;
}

}  // namespace samebits
