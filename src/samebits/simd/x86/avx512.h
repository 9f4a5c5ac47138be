// 16 lanes in one AVX-512 register. portable.h says what each function means. The includer
// supplies the intrinsics: the compiler's, or the tests' emulation of them. The multiplying
// instructions are in avx512_products.h or avx512vnni_products.h.
#pragma once
#include <cstdint>

#include "samebits/simd/x86/x86_256.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kLanes = 16;
inline constexpr int kFloatTileRows = 6;
inline constexpr int kFloatTilePanels = 4;
inline constexpr int kInt8TilePanels = 4;
inline constexpr bool kMultipliesSignedCodes = false;
inline constexpr int kBagVectors = 8;

struct F32 {
  __m512 all;
};
struct I32 {
  __m512i all;
};
struct Mask {
  __mmask16 all;
};

inline F32 splat(float x) { return {_mm512_set1_ps(x)}; }
inline I32 splat(int32_t x) { return {_mm512_set1_epi32(x)}; }

inline F32 splat_half(uint16_t bits) {
  return {_mm512_cvtph_ps(_mm256_set1_epi16(static_cast<int16_t>(bits)))};
}

inline F32 load(const float* from) { return {_mm512_loadu_ps(from)}; }
inline F32 load_halves(const uint16_t* from) { return {_mm512_cvtph_ps(load_256(from))}; }
inline I32 load(const int32_t* from) { return {_mm512_loadu_si512(from)}; }
inline I32 load(const int16_t* from) { return {_mm512_cvtepi16_epi32(load_256(from))}; }
inline I32 load(const uint16_t* from) { return {_mm512_cvtepu16_epi32(load_256(from))}; }
inline I32 load(const int8_t* from) { return {_mm512_cvtepi8_epi32(load_128(from))}; }
inline I32 load(const uint8_t* from) { return {_mm512_cvtepu8_epi32(load_128(from))}; }

inline F32 load_first(const float* from, int64_t count, float fill) {
  const auto wanted = static_cast<__mmask16>((1U << count) - 1);
  return {_mm512_mask_loadu_ps(_mm512_set1_ps(fill), wanted, from)};
}

inline void store(float* to, F32 x) { _mm512_storeu_ps(to, x.all); }
inline void store(int32_t* to, I32 x) { _mm512_storeu_si512(to, x.all); }
inline void store(uint16_t* to, I32 x) { store_256(to, _mm512_cvtepi32_epi16(x.all)); }
inline void store(uint8_t* to, I32 x) { store_128(to, _mm512_cvtepi32_epi8(x.all)); }

inline F32 operator+(F32 a, F32 b) { return {_mm512_add_ps(a.all, b.all)}; }
inline F32 operator-(F32 a, F32 b) { return {_mm512_sub_ps(a.all, b.all)}; }
inline F32 operator*(F32 a, F32 b) { return {_mm512_mul_ps(a.all, b.all)}; }
inline F32 operator/(F32 a, F32 b) { return {_mm512_div_ps(a.all, b.all)}; }
inline F32 fma(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }
inline F32 sqrt(F32 x) { return {_mm512_sqrt_ps(x.all)}; }
inline F32 round(F32 x) {
  return {_mm512_roundscale_ps(x.all, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
}

inline Mask operator<(F32 a, F32 b) { return {_mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ)}; }
inline Mask operator==(F32 a, F32 b) { return {_mm512_cmp_ps_mask(a.all, b.all, _CMP_EQ_OQ)}; }
inline F32 select(Mask mask, F32 yes, F32 no) {
  return {_mm512_mask_blend_ps(mask.all, no.all, yes.all)};
}
inline F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.all, b.all)}; }
inline F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.all, b.all)}; }

inline I32 operator+(I32 a, I32 b) { return {_mm512_add_epi32(a.all, b.all)}; }
inline I32 operator*(I32 a, I32 b) { return {_mm512_mullo_epi32(a.all, b.all)}; }
inline I32 operator&(I32 a, I32 b) { return {_mm512_and_si512(a.all, b.all)}; }
inline I32 operator|(I32 a, I32 b) { return {_mm512_or_si512(a.all, b.all)}; }
inline I32 operator^(I32 a, I32 b) { return {_mm512_xor_si512(a.all, b.all)}; }
template <int Bits>
I32 shift_left(I32 x) {
  return {_mm512_slli_epi32(x.all, Bits)};
}

inline I32 shift_right(I32 x, I32 counts) { return {_mm512_srlv_epi32(x.all, counts.all)}; }

inline void store_bytes(uint8_t* to, I32 first, I32 second, uint8_t flip) {
  const __m128i bits = _mm_set1_epi8(static_cast<char>(flip));
  store_128(to, _mm_xor_si128(_mm512_cvtepi32_epi8(first.all), bits));
  store_128(to + kLanes, _mm_xor_si128(_mm512_cvtepi32_epi8(second.all), bits));
}

// Swaps the rows and columns of a 4 x 4 matrix of lanes. Packing and unpacking do that too.
inline __m512i transpose_lanes(__m512i x) {
  const __m512i order = _mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0);
  return _mm512_permutexvar_epi32(order, x);
}

// The next three are only for backends with bundles. This gives the bytes max(x + zero_point,
// lowest), none of them over 255. The bundle's lanes are in order after transpose_lanes.
inline I32 narrow_bundle(const I32 (&x)[4], uint8_t zero_point, uint8_t lowest) {
  const auto words = [=](I32 first, I32 second) {
    return _mm512_adds_epi16(_mm512_packs_epi32(first.all, second.all),
                             _mm512_set1_epi16(zero_point));
  };
  return {_mm512_max_epu8(_mm512_packus_epi16(words(x[0], x[1]), words(x[2], x[3])),
                          _mm512_set1_epi8(static_cast<char>(lowest)))};
}
// The same where x is simply clamped to a byte.
inline I32 narrow_bundle(const I32 (&x)[4]) {
  return {_mm512_packus_epi16(_mm512_packs_epi32(x[0].all, x[1].all),
                              _mm512_packs_epi32(x[2].all, x[3].all))};
}
// Stores such bytes, `Vectors` vectors' to each of the first `Rows` rows.
template <int Vectors = 4, int Rows = 4 / Vectors>
void store_narrowed(uint8_t* to, I32 bytes, int64_t stride = 0) {
  const __m512i ordered = transpose_lanes(bytes.all);
  if constexpr (Vectors == 4) {
    _mm512_storeu_si512(to, ordered);
  } else {
    alignas(64) uint8_t all[4 * kLanes];
    _mm512_storeu_si512(all, ordered);
#pragma GCC unroll 4
    for (int64_t row = 0; row < Rows; ++row) {
      __builtin_memcpy(to + row * stride, all + row * Vectors * kLanes, size_t{Vectors} * kLanes);
    }
  }
}

inline F32 look_up(F32 table, I32 indices) {
  return {_mm512_permutexvar_ps(indices.all, table.all)};
}
inline I32 lane_numbers() {
  return {_mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)};
}
template <int Distance>
F32 swap_lanes(F32 x) {
  return look_up(x, lane_numbers() ^ splat(Distance));
}

inline I32 load_byte_table(const uint8_t* from) { return {_mm512_broadcast_i32x4(load_128(from))}; }
inline I32 look_up_bytes(I32 table, I32 indices) {
  return {_mm512_shuffle_epi8(table.all, indices.all)};
}
inline I32 select_bytes(I32 flags, I32 yes, I32 no) {
  return {_mm512_mask_blend_epi8(_mm512_movepi8_mask(flags.all), no.all, yes.all)};
}
inline I32 clear_flagged_bytes(I32 flags, I32 same) { return look_up_bytes(same, flags); }

inline F32 nan_to_zero(F32 x) {
  return select({_mm512_cmp_ps_mask(x.all, x.all, _CMP_ORD_Q)}, x, splat(0.0F));
}

inline I32 to_int(F32 x) { return {_mm512_cvtps_epi32(x.all)}; }
inline F32 to_float(I32 x) { return {_mm512_cvtepi32_ps(x.all)}; }
inline I32 bits_of(F32 x) { return {_mm512_castps_si512(x.all)}; }
inline F32 from_bits(I32 x) { return {_mm512_castsi512_ps(x.all)}; }

// For packed_codes.h. A permutation reads four bits of each index, so it masks and converts at
// once.
template <int Bits>
F32 low_bits_to_float(I32 x) {
  return look_up(to_float(lane_numbers() & splat((1 << Bits) - 1)), x);
}
// The two words take turns in the lanes, which needs only a load.
inline I32 scatter_nibbles(const uint8_t* from) {
  int64_t words = 0;
  __builtin_memcpy(&words, from, sizeof(words));
  return shift_right({_mm512_set1_epi64(words)},
                     {_mm512_set_epi32(28, 28, 24, 24, 20, 20, 16, 16, 12, 12, 8, 8, 4, 4, 0, 0)});
}
inline F32 unscatter_nibbles(F32 x) {
  const __m512i order = _mm512_set_epi32(15, 13, 11, 9, 7, 5, 3, 1, 14, 12, 10, 8, 6, 4, 2, 0);
  return {_mm512_permutexvar_ps(order, x.all)};
}

inline __m256 low_half(F32 x) { return _mm512_castps512_ps256(x.all); }
inline __m256 high_half(F32 x) {
  return _mm256_castsi256_ps(_mm512_extracti64x4_epi64(bits_of(x).all, 1));
}
inline float reduce_add(F32 x) { return reduce_add_8(_mm256_add_ps(low_half(x), high_half(x))); }
inline float reduce_max(F32 x) { return reduce_max_8(_mm256_max_ps(low_half(x), high_half(x))); }

// Adds to a lane the products of its two int16 by int16.
inline I32 add_word_products(I32 sums, I32 a, I32 b);

using WordPairs = I32;

inline WordPairs load_word_pairs(const int16_t* from) { return {_mm512_loadu_si512(from)}; }
inline WordPairs load_word_pairs(const int8_t* from) {
  return {_mm512_cvtepi8_epi16(load_256(from))};
}
inline I32 add_word_products(I32 sums, const int16_t* pair, WordPairs columns) {
  return add_word_products(sums, splat(load_32(pair)), columns);
}

inline I32 add_pair_products(I32 sums, const uint8_t* a, const uint8_t* b, const int16_t* weights) {
  const I32 pairs = load(a) | shift_left<16>(load(b));
  return add_word_products(sums, pairs, load_word_pairs(weights));
}

}  // namespace samebits::SAMEBITS_ISA
