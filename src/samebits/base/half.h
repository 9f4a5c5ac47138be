// 16-bit floats, converted in software so that every CPU agrees.
#pragma once
#include <bit>
#include <cstdint>

namespace samebits {

inline constexpr float kSmallestHalf = 0x1p-24F;

inline float float_from_half(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7FFFU;
  uint32_t bits = 0;
  if (magnitude >= 0x7C00) {  // infinity or NaN
    bits = 0x7F800000 | (magnitude << 13);
  } else if (magnitude >= 0x0400) {  // normal: move the exponent's bias from 15 to 127
    bits = (magnitude << 13) + (112U << 23);
  } else {
    bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(sign | bits);
}

// Rounds to nearest, ties to even.
inline uint16_t half_from_float(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  uint32_t half = 0;
  if (magnitude > 0x7F800000) {
    half = 0x7E00;
  } else if (magnitude >= std::bit_cast<uint32_t>(65520.0F)) {
    half = 0x7C00;
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p-14F)) {
    half = (magnitude - (112U << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  } else {  // subnormal: adding 0.5 rounds to a multiple of 2^-24, the spacing of such halves
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
           std::bit_cast<uint32_t>(0.5F);
  }
  return static_cast<uint16_t>(((bits >> 16) & 0x8000) | half);
}

inline float float_from_bfloat(uint16_t bfloat) {
  return std::bit_cast<float>(uint32_t{bfloat} << 16);
}

inline uint16_t bfloat_from_float(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) {
    return 0x7FC0;
  }
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

}  // namespace samebits
