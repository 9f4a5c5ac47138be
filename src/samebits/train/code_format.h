// The types that training rounds to: integers of 2 to 8 bits, and two 8-bit floats.
//
// A code takes one int8. An unsigned type's codes and zero point are moved down together, which
// changes no value, so a symmetric range always has the zero point 0.
#pragma once
#include <array>

#include "samebits/calib/method.h"

namespace samebits {

class CodeFormat {
 public:
  // Throws ValueError for an unknown name.
  static const CodeFormat& named(std::string_view name);

  CodeFormat(std::string_view name, int bits, bool is_signed);
  CodeFormat(std::string_view name, int mantissa_bits, int bias, float largest);

  // What calibration sees. An 8-bit float looks like int8.
  const Format& type() const { return type_; }
  bool is_integer() const { return mantissa_bits_ == 0; }

  // The scale is NaN if the range is not finite.
  ScaleAndZero parameters_for(const ClipRange& range) const;
  // Rounds x * inverse to nearest, ties to even, and saturates.
  void encode(const Kernels& kernels, const float* x, int64_t count, float inverse,
              int64_t zero_point, int8_t* codes) const;
  void decode(const Kernels& kernels, const int8_t* codes, int64_t count, float scale,
              int64_t zero_point, float* x) const;

 private:
  int8_t encode_float(float x) const;
  int64_t half_span() const { return int64_t{1} << (type_.bits - 1); }

  Format type_;
  int mantissa_bits_ = 0;
  int bias_ = 0;
  float largest_ = 0;
  std::array<float, UINT8_MAX + 1> float_values_{};
};

}  // namespace samebits
