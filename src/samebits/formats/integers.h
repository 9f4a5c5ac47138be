// The integer formats: evenly spaced values, with a scale and a zero point.
#pragma once
#include "samebits/formats/format.h"

namespace samebits {

constexpr Format signed_format(std::string_view name, int bits) {
  const DType wide = bits == 16 ? DType::kInt16 : DType::kInt32;
  const int64_t half = int64_t{1} << (bits - 1);
  return {name, bits, bits <= 8 ? DType::kInt8 : wide, -half, half - 1};
}

constexpr Format unsigned_format(std::string_view name, int bits) {
  return {name, bits, bits <= 8 ? DType::kUInt8 : DType::kUInt16, 0, (int64_t{1} << bits) - 1};
}

// Narrow codes lose too much with one scale for a row. A float16 scale for 32 weights costs half a
// bit a weight, and is what the fastest narrow kernel takes.
constexpr Format in_groups(Format format) {
  format.group_size = 32;
  format.scale_dtype = DType::kFloat16;
  return format;
}

}  // namespace samebits
