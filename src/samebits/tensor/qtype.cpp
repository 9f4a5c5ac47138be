#include "samebits/tensor/qtype.h"

#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "samebits/base/checked.h"

namespace samebits {

namespace {

static_assert(std::endian::native == std::endian::little, "samebits assumes little-endian words");

constexpr std::array<QType, 9> kTypes{{
    {"int2", 2, DType::kInt8, -2, 1},
    {"uint2", 2, DType::kUInt8, 0, 3},
    {"int4", 4, DType::kInt8, -8, 7},
    {"uint4", 4, DType::kUInt8, 0, 15},
    {"int8", 8, DType::kInt8, INT8_MIN, INT8_MAX},
    {"uint8", 8, DType::kUInt8, 0, UINT8_MAX},
    {"int16", 16, DType::kInt16, INT16_MIN, INT16_MAX},
    {"uint16", 16, DType::kUInt16, 0, UINT16_MAX},
    {"int32", 32, DType::kInt32, INT32_MIN, INT32_MAX},
}};

// Eight codes are moved at once, as the bytes of a 64-bit word.
constexpr int64_t kWordCodes = 8;
constexpr uint64_t kEveryByte = 0x0101010101010101;
constexpr uint64_t kEveryTwoBytes = 0x0001000100010001;
constexpr uint64_t kEveryFourBytes = 0x0000000100000001;

constexpr uint64_t ones(int bits) { return (uint64_t{1} << bits) - 1; }

template <int Bits>
void pack_word(const uint8_t* codes, int64_t count, uint8_t* packed) {
  uint64_t word = 0;
  std::memcpy(&word, codes, count);
  word &= kEveryByte * ones(Bits);
  word = (word | word >> (8 - Bits)) & kEveryTwoBytes * ones(2 * Bits);
  word = (word | word >> (16 - 2 * Bits)) & kEveryFourBytes * ones(4 * Bits);
  word |= word >> (32 - 4 * Bits);
  std::memcpy(packed, &word, ceil_div(count * Bits, 8));
}

template <int Bits>
void unpack_word(const uint8_t* packed, int64_t count, uint64_t sign_bits, uint8_t* codes) {
  uint64_t word = 0;
  std::memcpy(&word, packed, ceil_div(count * Bits, 8));
  word = (word | word << (32 - 4 * Bits)) & kEveryFourBytes * ones(4 * Bits);
  word = (word | word << (16 - 2 * Bits)) & kEveryTwoBytes * ones(2 * Bits);
  word = (word | word << (8 - Bits)) & kEveryByte * ones(Bits);
  word |= (word & sign_bits) * ones(9 - Bits);
  std::memcpy(codes, &word, count);
}

// Calls body(first code, number of codes) for each word, with a constant number where it can.
template <typename Body>
[[gnu::flatten]] void for_each_word(int64_t count, Body body) {
  int64_t at = 0;
  for (; at + kWordCodes <= count; at += kWordCodes) {
    body(at, kWordCodes);
  }
  if (at < count) {
    body(at, count - at);
  }
}

}  // namespace

int64_t QType::bytes_for(int64_t count) const { return ceil_div(checked_mul(count, bits), 8); }

const QType& qtype_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const QType& type : kTypes) {
    if (type.name == name) {
      return type;
    }
    names.push_back(type.name);
  }
  throw ValueError("dtype is '", name, "'; it must be one of ", join(names));
}

void pack_codes(const uint8_t* codes, int64_t count, int bits, uint8_t* packed) {
  if (bits == 4) {
    for_each_word(count,
                  [=](int64_t at, int64_t n) { pack_word<4>(codes + at, n, packed + (at >> 1)); });
  } else {
    for_each_word(count,
                  [=](int64_t at, int64_t n) { pack_word<2>(codes + at, n, packed + (at >> 2)); });
  }
}

void unpack_codes(const uint8_t* packed, int64_t count, int bits, bool is_signed, uint8_t* codes) {
  const uint64_t signs = is_signed ? kEveryByte << (bits - 1) : 0;
  if (bits == 4) {
    for_each_word(count, [=](int64_t at, int64_t n) {
      unpack_word<4>(packed + (at >> 1), n, signs, codes + at);
    });
  } else {
    for_each_word(count, [=](int64_t at, int64_t n) {
      unpack_word<2>(packed + (at >> 2), n, signs, codes + at);
    });
  }
}

}  // namespace samebits
