// The vector types of the portable backend, and the definition of what every backend's must do.
//
// A vector has 16 lanes on every instruction set, whatever its registers hold. That is what lets a
// kernel be written once and add in the same order everywhere.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>

#include "samebits/base/half.h"

namespace samebits::portable {

inline constexpr int kLanes = 16;

// The tile of rows x 16-column panels that the registers hold.
inline constexpr int kFloatTileRows = 2;
inline constexpr int kFloatTilePanels = 1;
inline constexpr int kInt8TileRows = 2;
inline constexpr int kInt8TilePanels = 1;
// Whether add_quad_products takes each code for 128 less than it is.
inline constexpr bool kMultipliesSignedCodes = false;
// The vectors of an embedding bag's sum that they hold.
inline constexpr int kBagVectors = 1;

template <typename T>
struct Lanes {
  T lane[kLanes];
};
using F32 = Lanes<float>;
using I32 = Lanes<int32_t>;
using Mask = Lanes<bool>;

template <typename Function>
auto each_lane(Function function) {
  Lanes<decltype(function(0))> result;
  for (int i = 0; i < kLanes; ++i) {
    result.lane[i] = function(i);
  }
  return result;
}

inline F32 splat(float x) {
  return each_lane([&](int) { return x; });
}
inline I32 splat(int32_t x) {
  return each_lane([&](int) { return x; });
}

// From a float16's bits.
inline F32 splat_half(uint16_t bits) { return splat(float_from_half(bits)); }
// One value in lanes 0 to 7, and another in the rest.
inline I32 splat_halves(int32_t low, int32_t high) {
  return each_lane([&](int i) { return i < kLanes / 2 ? low : high; });
}

// From 16 float16s' bits.
inline F32 load_halves(const uint16_t* from) {
  return each_lane([&](int i) { return float_from_half(from[i]); });
}

inline F32 load(const float* from) {
  return each_lane([&](int i) { return from[i]; });
}

// Integers of 8, 16 or 32 bits, widened.
template <typename Integer>
I32 load(const Integer* from) {
  return each_lane([&](int i) { return int32_t{from[i]}; });
}

// Reads `count` <= 16 elements and no more; the other lanes hold `fill`.
inline F32 load_first(const float* from, int64_t count, float fill) {
  return each_lane([&](int i) { return i < count ? from[i] : fill; });
}

// Integers keep their low bits.
template <typename To, typename T>
void store(To* to, const Lanes<T>& x) {
  for (int i = 0; i < kLanes; ++i) {
    to[i] = static_cast<To>(x.lane[i]);
  }
}

inline F32 operator+(const F32& a, const F32& b) {
  return each_lane([&](int i) { return a.lane[i] + b.lane[i]; });
}
inline F32 operator-(const F32& a, const F32& b) {
  return each_lane([&](int i) { return a.lane[i] - b.lane[i]; });
}
inline F32 operator*(const F32& a, const F32& b) {
  return each_lane([&](int i) { return a.lane[i] * b.lane[i]; });
}
inline F32 operator/(const F32& a, const F32& b) {
  return each_lane([&](int i) { return a.lane[i] / b.lane[i]; });
}
inline F32 fma(const F32& a, const F32& b, const F32& c) {
  return each_lane([&](int i) { return std::fma(a.lane[i], b.lane[i], c.lane[i]); });
}
inline F32 sqrt(const F32& x) {
  return each_lane([&](int i) { return std::sqrt(x.lane[i]); });
}

// To nearest, ties to even.
inline F32 round(const F32& x) {
  return each_lane([&](int i) { return std::nearbyint(x.lane[i]); });
}

inline Mask operator<(const F32& a, const F32& b) {
  return each_lane([&](int i) { return a.lane[i] < b.lane[i]; });
}
inline Mask operator==(const F32& a, const F32& b) {
  return each_lane([&](int i) { return a.lane[i] == b.lane[i]; });
}
inline F32 select(const Mask& mask, const F32& yes, const F32& no) {
  return each_lane([&](int i) { return mask.lane[i] ? yes.lane[i] : no.lane[i]; });
}

// With a NaN or two zeros, both give b.
inline F32 min(const F32& a, const F32& b) { return select(a < b, a, b); }
inline F32 max(const F32& a, const F32& b) { return select(b < a, a, b); }

// Wraps.
inline I32 operator+(const I32& a, const I32& b) {
  return each_lane([&](int i) { return static_cast<int32_t>(int64_t{a.lane[i]} + b.lane[i]); });
}
inline I32 operator*(const I32& a, const I32& b) {
  return each_lane([&](int i) { return static_cast<int32_t>(int64_t{a.lane[i]} * b.lane[i]); });
}
inline I32 operator&(const I32& a, const I32& b) {
  return each_lane([&](int i) { return a.lane[i] & b.lane[i]; });
}
inline I32 operator|(const I32& a, const I32& b) {
  return each_lane([&](int i) { return a.lane[i] | b.lane[i]; });
}
inline I32 operator^(const I32& a, const I32& b) {
  return each_lane([&](int i) { return a.lane[i] ^ b.lane[i]; });
}
template <int Bits>
I32 shift_left(const I32& x) {
  return each_lane([&](int i) { return x.lane[i] << Bits; });
}

// Shifts in zeros; each lane by its own count, from 0 to 31.
inline I32 shift_right(const I32& x, const I32& counts) {
  return each_lane([&](int i) {
    return static_cast<int32_t>(static_cast<uint32_t>(x.lane[i]) >> counts.lane[i]);
  });
}

// 32 lanes as bytes, each from -128 to 127, with `flip` (0 or 0x80) applied by exclusive or.
inline void store_bytes(uint8_t* to, const I32& first, const I32& second, uint8_t flip) {
  for (int i = 0; i < kLanes; ++i) {
    to[i] = static_cast<uint8_t>(first.lane[i] ^ flip);
    to[kLanes + i] = static_cast<uint8_t>(second.lane[i] ^ flip);
  }
}

// Lane i takes lane i ^ Distance, which is 1, 2, 4 or 8.
template <int Distance>
F32 swap_lanes(const F32& x) {
  return each_lane([&](int i) { return x.lane[i ^ Distance]; });
}
// Each lane takes the lane of `table` that its lowest four bits name.
inline F32 look_up(const F32& table, const I32& indices) {
  return each_lane([&](int i) { return table.lane[indices.lane[i] & 15]; });
}

// These four take a vector as 64 bytes.
struct ByteLanes {
  uint8_t byte[4 * kLanes];
};
template <typename Function, typename... Vectors>
I32 each_byte(Function function, const Vectors&... x) {
  return [&](const auto&... bytes) {
    ByteLanes result;
    for (int i = 0; i < 4 * kLanes; ++i) {
      result.byte[i] = function(bytes.byte[i]...);
    }
    return __builtin_bit_cast(I32, result);
  }(__builtin_bit_cast(ByteLanes, x)...);
}
// A table of 16 bytes for look_up_bytes, whose indices are all below 16.
inline I32 load_byte_table(const uint8_t* from) {
  I32 table{};
  std::memcpy(&table, from, 16);
  return table;
}
inline I32 look_up_bytes(const I32& table, const I32& indices) {
  const auto entries = __builtin_bit_cast(ByteLanes, table);
  return each_byte([&](uint8_t index) { return entries.byte[index]; }, indices);
}
// `yes` where a byte of `flags` has its top bit set.
inline I32 select_bytes(const I32& flags, const I32& yes, const I32& no) {
  return each_byte([](uint8_t flag, uint8_t a, uint8_t b) { return flag >= 0x80 ? a : b; }, flags,
                   yes, no);
}
// select_bytes(flags, 0, same), where all bytes of `same` are equal.
inline I32 clear_flagged_bytes(const I32& flags, const I32& same) {
  return select_bytes(flags, splat(0), same);
}

inline F32 nan_to_zero(const F32& x) {
  return each_lane([&](int i) { return std::isnan(x.lane[i]) ? 0 : x.lane[i]; });
}

// To nearest, ties to even. The caller has clamped x into the range of int32.
inline I32 to_int(const F32& x) {
  return each_lane([&](int i) { return static_cast<int32_t>(std::nearbyint(x.lane[i])); });
}
inline F32 to_float(const I32& x) {
  return each_lane([&](int i) { return static_cast<float>(x.lane[i]); });
}
inline I32 bits_of(const F32& x) { return __builtin_bit_cast(I32, x); }
inline F32 from_bits(const I32& x) { return __builtin_bit_cast(F32, x); }

// The halving tree: lane i with i + 8, then i + 4, i + 2 and i + 1.
template <typename Combine>
float reduce(F32 x, Combine combine) {
  for (int width = kLanes / 2; width > 0; width /= 2) {
    for (int i = 0; i < width; ++i) {
      x.lane[i] = combine(x.lane[i], x.lane[i + width]);
    }
  }
  return x.lane[0];
}
inline float reduce_add(const F32& x) {
  return reduce(x, [](float a, float b) { return a + b; });
}
inline float reduce_max(const F32& x) {
  return reduce(x, [](float a, float b) { return b < a ? a : b; });
}

// The integer product uses the compiler's generic 16-byte vectors, which every target has.
using Words = int16_t __attribute__((vector_size(16)));
using UnsignedWords = uint16_t __attribute__((vector_size(16)));
using Doubles = int32_t __attribute__((vector_size(16)));
using UnsignedDoubles = uint32_t __attribute__((vector_size(16)));

// Four int8 weights for each of 16 columns.
struct WeightQuads {
  Words even[4];
  Words odd[4];
};

// Four uint8 codes of one row.
struct CodeQuad {
  Words even;
  Words odd;
};

inline WeightQuads load_weight_quads(const int8_t* from) {
  WeightQuads weights;
  for (int64_t part = 0; part < 4; ++part) {
    UnsignedWords pairs;
    std::memcpy(&pairs, from + part * sizeof(pairs), sizeof(pairs));
    weights.even[part] = reinterpret_cast<Words>(pairs << 8) >> 8;
    weights.odd[part] = reinterpret_cast<Words>(pairs) >> 8;
  }
  return weights;
}

// One of the four quads in a step of 16 codes, all of which may be read.
template <int64_t Quad>
CodeQuad splat_code_quad(const uint8_t* step) {
  uint32_t quad = 0;
  std::memcpy(&quad, step + 4 * Quad, sizeof(quad));
  const auto pairs = reinterpret_cast<UnsignedWords>(UnsignedDoubles{} + quad);
  return {reinterpret_cast<Words>(pairs & 0xFF), reinterpret_cast<Words>(pairs >> 8)};
}

inline Doubles add_adjacent(Words products) {
  const Doubles low =
      reinterpret_cast<Doubles>(reinterpret_cast<UnsignedDoubles>(products) << 16) >> 16;
  return low + (reinterpret_cast<Doubles>(products) >> 16);
}

// Adds, in each lane, the four products of that column's weights with the codes.
inline I32 add_quad_products(I32 sums, const CodeQuad& codes, const WeightQuads& weights) {
  for (int64_t part = 0; part < 4; ++part) {
    Doubles four;
    std::memcpy(&four, sums.lane + 4 * part, sizeof(four));
    four +=
        add_adjacent(codes.even * weights.even[part]) + add_adjacent(codes.odd * weights.odd[part]);
    std::memcpy(sums.lane + 4 * part, &four, sizeof(four));
  }
  return sums;
}

// Adds, in each lane, the products of four int8 codes with that lane's four bytes, which are from 0
// to 127. The sums start at 0, and only narrow_sums can read them. With kNarrowSumsAre16Bits, they
// hold only 2^(7 - n) such steps with bytes of n bits.
inline constexpr bool kNarrowSumsAre16Bits = false;
// Whether the weights may go up to 255 after all.
inline constexpr bool kNarrowWeightsHave8Bits = false;
inline I32 add_narrow_products(I32 sums, const int8_t* codes, const I32& weights) {
  uint32_t quad = 0;
  std::memcpy(&quad, codes, sizeof(quad));
  const auto pairs = reinterpret_cast<UnsignedWords>(UnsignedDoubles{} + quad);
  const Words even = reinterpret_cast<Words>(pairs << 8) >> 8;
  const Words odd = reinterpret_cast<Words>(pairs) >> 8;
  for (int64_t part = 0; part < 4; ++part) {
    Words bytes;
    Doubles four;
    std::memcpy(&bytes, weights.lane + 4 * part, sizeof(bytes));
    std::memcpy(&four, sums.lane + 4 * part, sizeof(four));
    four += add_adjacent(even * (bytes & 0xFF) + odd * (bytes >> 8));
    std::memcpy(sums.lane + 4 * part, &four, sizeof(four));
  }
  return sums;
}
inline I32 narrow_sums(const I32& sums) { return sums; }

// Adds a[i] * weights[2 * i] + b[i] * weights[2 * i + 1] in lane i. Weights are within +-255.
inline I32 add_pair_products(const I32& sums, const uint8_t* a, const uint8_t* b,
                             const int16_t* weights) {
  return sums +
         each_lane([&](int64_t i) { return a[i] * weights[2 * i] + b[i] * weights[2 * i + 1]; });
}

// Two int16 for each of 16 columns, which may be stored as int8.
struct WordPairs {
  int16_t words[2 * kLanes];
};
template <typename Code>
WordPairs load_word_pairs(const Code* from) {
  WordPairs pairs;
  for (int i = 0; i < 2 * kLanes; ++i) {
    pairs.words[i] = int16_t{from[i]};
  }
  return pairs;
}
// Adds, in each lane, the two products of that column's words with `pair`. Wraps.
inline I32 add_word_products(const I32& sums, const int16_t* pair, const WordPairs& columns) {
  return each_lane([&](int64_t i) {
    return static_cast<int32_t>(sums.lane[i] + int64_t{pair[0]} * columns.words[2 * i] +
                                int64_t{pair[1]} * columns.words[2 * i + 1]);
  });
}

// Transposes 8 x 8 elements of 32 bits. Strides count elements.
template <typename T>
void transpose_8x8(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  for (int row = 0; row < 8; ++row) {
    for (int column = 0; column < 8; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

}  // namespace samebits::portable
