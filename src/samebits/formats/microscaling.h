// Small floats in blocks that share a scale of one byte: the Open Compute Project's MX formats, and
// NVIDIA's NVFP4.
#pragma once
#include "samebits/formats/float8.h"

namespace samebits {

// A sign, two bits of exponent and one of mantissa.
inline constexpr std::array<float, 16> kE2M1Values{0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                                   -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
inline constexpr std::array<int8_t, 16> kE2M1Halves{0, 1,  2,  3,  4,  6,  8,  12,
                                                    0, -1, -2, -3, -4, -6, -8, -12};

// Ties go to the even code.
inline uint8_t nearest_e2m1(float x) {
  constexpr int kSign = 8;
  int code = std::signbit(x) ? kSign : 0;
  for (int above = 1; above < kSign; ++above) {
    const float middle = (kE2M1Values[above - 1] + kE2M1Values[above]) / 2;
    code += std::abs(x) > middle || (std::abs(x) == middle && above % 2 == 0) ? 1 : 0;
  }
  return code;
}
inline constexpr CodeTable kE2M1Table{kE2M1Values, 6, nearest_e2m1};
inline constexpr Levels kE2M1Levels{kE2M1Halves.data(), kGroupLevelBits, 0.5F, false};

// The powers of two from 2^-127 to 2^127.
inline constexpr std::array<float, 256> kE8M0Values = [] {
  std::array<float, 256> values{0x1p-127F};
  for (int32_t code = 1; code < UINT8_MAX; ++code) {
    values[code] = std::bit_cast<float>(code << 23);
  }
  values.back() = NAN;
  return values;
}();
// MX rounds a scale down.
inline uint8_t exponent_of(float x) { return std::bit_cast<uint32_t>(x) >> 23; }
inline constexpr CodeTable kE8M0Table{kE8M0Values, 0x1p127F, exponent_of};

constexpr Format in_blocks(Format format, int64_t size, const CodeTable& scales) {
  format.group_size = size;
  format.scale_dtype = DType::kUInt8;
  format.scale_table = &scales;
  return format;
}

constexpr Format mxfp8_format() {
  return in_blocks(float8_format("mxfp8", "", E4M3::kTable), 32, kE8M0Table);
}

constexpr Format mxfp4_format() {
  Format format = in_blocks({"mxfp4", 4, DType::kUInt8, 0, 15, &kE2M1Table}, 32, kE8M0Table);
  format.levels = &kE2M1Levels;
  return format;
}

constexpr Format nvfp4_format() {
  Format format = in_blocks({"nvfp4", 4, DType::kUInt8, 0, 15, &kE2M1Table}, 16, E4M3::kTable);
  format.has_tensor_scale = true;
  return format;
}

}  // namespace samebits
