#include "samebits/train/code_format.h"

#include <bit>
#include <cmath>

namespace samebits {

namespace {

constexpr int kFloatMantissaBits = 23;
constexpr int kFloatBias = 127;
constexpr uint32_t kSignOfCode = 0x80;

}  // namespace

const CodeFormat& CodeFormat::named(std::string_view name) {
  static const std::vector<CodeFormat> formats{
      {"int2", 2, true},
      {"int3", 3, true},
      {"int4", 4, true},
      {"int5", 5, true},
      {"int6", 6, true},
      {"int7", 7, true},
      {"int8", 8, true},
      {"uint2", 2, false},
      {"uint3", 3, false},
      {"uint4", 4, false},
      {"uint5", 5, false},
      {"uint6", 6, false},
      {"uint7", 7, false},
      {"uint8", 8, false},
      {"float8_e4m3fn", 3, 7, 448},
      {"float8_e5m2", 2, 15, 57344},
  };
  std::vector<std::string_view> names;
  for (const CodeFormat& format : formats) {
    if (format.type_.name == name) {
      return format;
    }
    names.push_back(format.type_.name);
  }
  throw ValueError("the type is '", name, "'; it must be one of ", join(names));
}

CodeFormat::CodeFormat(std::string_view name, int bits, bool is_signed)
    : type_{name, bits, is_signed ? DType::kInt8 : DType::kUInt8, 0, 0} {
  type_.lowest = is_signed ? -half_span() : 0;
  type_.highest = type_.lowest + 2 * half_span() - 1;
}

CodeFormat::CodeFormat(std::string_view name, int mantissa_bits, int bias, float largest)
    : type_{name, 8, DType::kInt8, INT8_MIN, INT8_MAX},
      mantissa_bits_(mantissa_bits),
      bias_(bias),
      largest_(largest) {
  // Codes beyond `largest` are never written, so their meaning does not matter.
  for (uint32_t code = 0; code < kSignOfCode; ++code) {
    const int exponent = std::max(static_cast<int>(code >> mantissa_bits), 1);
    const uint32_t significand = code - ((exponent - 1) << mantissa_bits);
    float_values_[code] =
        std::ldexp(static_cast<float>(significand), exponent - bias - mantissa_bits);
    float_values_[code | kSignOfCode] = -float_values_[code];
  }
}

ScaleAndZero CodeFormat::parameters_for(const ClipRange& range) const {
  if (!std::isfinite(range.symmetric ? range.high : range.high - range.low)) {
    return {NAN, 0};
  }
  if (!is_integer()) {
    const float scale = range.high / largest_;
    return {scale < kSmallestScale ? 1 : scale, 0};
  }
  const ScaleAndZero own = samebits::parameters_for(range, type_);
  return {own.scale, own.zero_point - type_.lowest - half_span()};
}

int8_t CodeFormat::encode_float(float x) const {
  const float size = std::isnan(x) ? 0 : std::min(std::abs(x), largest_);
  const int exponent =
      std::max(std::bit_cast<int32_t>(size) >> kFloatMantissaBits, kFloatBias + 1 - bias_);
  // The last bit of this number is the format's step at that exponent, so adding it rounds.
  const int32_t anchor = (exponent + kFloatMantissaBits - mantissa_bits_) << kFloatMantissaBits;
  const int32_t steps = std::bit_cast<int32_t>(size + std::bit_cast<float>(anchor)) - anchor;
  const int32_t code = ((exponent - kFloatBias + bias_ - 1) << mantissa_bits_) + steps;
  return static_cast<int8_t>(code | (std::signbit(x) ? kSignOfCode : 0));
}

void CodeFormat::encode(const Kernels& kernels, const float* x, int64_t count, float inverse,
                        int64_t zero_point, int8_t* codes) const {
  if (!is_integer()) {
    std::transform(x, x + count, codes, [&](float value) { return encode_float(value * inverse); });
    return;
  }
  const auto zero = static_cast<float>(zero_point);
  const auto half = static_cast<float>(half_span());
  kernels.quantize(
      {x, count, {&inverse, &zero, false}, false, -half, half - 1, CodeType::kInt8, codes});
}

void CodeFormat::decode(const Kernels& kernels, const int8_t* codes, int64_t count, float scale,
                        int64_t zero_point, float* x) const {
  if (!is_integer()) {
    std::transform(codes, codes + count, x,
                   [&](int8_t code) { return float_values_[static_cast<uint8_t>(code)] * scale; });
    return;
  }
  const auto zero = static_cast<float>(zero_point);
  kernels.dequantize(codes, CodeType::kInt8, count, {&scale, &zero, false}, x);
}

}  // namespace samebits
