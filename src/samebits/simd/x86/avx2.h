// 16 lanes in two AVX2 registers. portable.h says what each function means. The multiplying
// instructions are in avx2_products.h or avxvnni_products.h.
#pragma once
#include <immintrin.h>

#include <cstdint>

#include "samebits/simd/x86/x86_256.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kLanes = 16;
inline constexpr int kFloatTileRows = 6;
inline constexpr int kFloatTilePanels = 1;
inline constexpr int kInt8TilePanels = 1;
inline constexpr bool kMultipliesSignedCodes = false;
inline constexpr int kBagVectors = 4;

struct F32 {
  __m256 low;
  __m256 high;
};
struct I32 {
  __m256i low;
  __m256i high;
};
struct Mask {
  __m256 low;
  __m256 high;
};

inline F32 splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
inline I32 splat(int32_t x) { return {_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }

inline F32 splat_half(uint16_t bits) {
  const __m256 x = _mm256_cvtph_ps(_mm_set1_epi16(static_cast<int16_t>(bits)));
  return {x, x};
}
inline I32 splat_halves(int32_t low, int32_t high) {
  return {_mm256_set1_epi32(low), _mm256_set1_epi32(high)};
}

inline __m128i load_64(const void* from) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(from));
}

inline F32 load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
inline F32 load_halves(const uint16_t* from) {
  return {_mm256_cvtph_ps(load_128(from)), _mm256_cvtph_ps(load_128(from + 8))};
}
inline I32 load(const int32_t* from) { return {load_256(from), load_256(from + 8)}; }
inline I32 load(const int16_t* from) {
  return {_mm256_cvtepi16_epi32(load_128(from)), _mm256_cvtepi16_epi32(load_128(from + 8))};
}
inline I32 load(const uint16_t* from) {
  return {_mm256_cvtepu16_epi32(load_128(from)), _mm256_cvtepu16_epi32(load_128(from + 8))};
}
inline I32 load(const int8_t* from) {
  return {_mm256_cvtepi8_epi32(load_64(from)), _mm256_cvtepi8_epi32(load_64(from + 8))};
}
inline I32 load(const uint8_t* from) {
  return {_mm256_cvtepu8_epi32(load_64(from)), _mm256_cvtepu8_epi32(load_64(from + 8))};
}

inline __m256 load_first_8(const float* from, int64_t count, float fill) {
  const __m256i wanted = _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return _mm256_blendv_ps(_mm256_set1_ps(fill), _mm256_maskload_ps(from, wanted),
                          _mm256_castsi256_ps(wanted));
}
inline F32 load_first(const float* from, int64_t count, float fill) {
  return {load_first_8(from, count, fill), load_first_8(from + 8, count - 8, fill)};
}

// The low bits that `keep` selects from each lane, as 16 words in order.
inline __m256i to_words(I32 x, int32_t keep) {
  const __m256i bits = _mm256_set1_epi32(keep);
  const __m256i interleaved =
      _mm256_packus_epi32(_mm256_and_si256(x.low, bits), _mm256_and_si256(x.high, bits));
  return _mm256_permute4x64_epi64(interleaved, 0xD8);
}

inline void store(float* to, F32 x) {
  _mm256_storeu_ps(to, x.low);
  _mm256_storeu_ps(to + 8, x.high);
}
inline void store(int32_t* to, I32 x) {
  store_256(to, x.low);
  store_256(to + 8, x.high);
}
inline void store(uint16_t* to, I32 x) { store_256(to, to_words(x, 0xFFFF)); }
inline void store(uint8_t* to, I32 x) {
  const __m256i words = to_words(x, 0xFF);
  store_128(to,
            _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

inline F32 operator+(F32 a, F32 b) {
  return {_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)};
}
inline F32 operator-(F32 a, F32 b) {
  return {_mm256_sub_ps(a.low, b.low), _mm256_sub_ps(a.high, b.high)};
}
inline F32 operator*(F32 a, F32 b) {
  return {_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)};
}
inline F32 operator/(F32 a, F32 b) {
  return {_mm256_div_ps(a.low, b.low), _mm256_div_ps(a.high, b.high)};
}
inline F32 fma(F32 a, F32 b, F32 c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
inline F32 sqrt(F32 x) { return {_mm256_sqrt_ps(x.low), _mm256_sqrt_ps(x.high)}; }
inline F32 round(F32 x) {
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return {_mm256_round_ps(x.low, kNearest), _mm256_round_ps(x.high, kNearest)};
}

inline Mask operator<(F32 a, F32 b) {
  return {_mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ), _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ)};
}
inline Mask operator==(F32 a, F32 b) {
  return {_mm256_cmp_ps(a.low, b.low, _CMP_EQ_OQ), _mm256_cmp_ps(a.high, b.high, _CMP_EQ_OQ)};
}
inline F32 select(Mask mask, F32 yes, F32 no) {
  return {_mm256_blendv_ps(no.low, yes.low, mask.low),
          _mm256_blendv_ps(no.high, yes.high, mask.high)};
}
inline F32 min(F32 a, F32 b) {
  return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)};
}
inline F32 max(F32 a, F32 b) {
  return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)};
}

inline I32 operator+(I32 a, I32 b) {
  return {_mm256_add_epi32(a.low, b.low), _mm256_add_epi32(a.high, b.high)};
}
inline I32 operator*(I32 a, I32 b) {
  return {_mm256_mullo_epi32(a.low, b.low), _mm256_mullo_epi32(a.high, b.high)};
}
inline I32 operator&(I32 a, I32 b) {
  return {_mm256_and_si256(a.low, b.low), _mm256_and_si256(a.high, b.high)};
}
inline I32 operator|(I32 a, I32 b) {
  return {_mm256_or_si256(a.low, b.low), _mm256_or_si256(a.high, b.high)};
}
inline I32 operator^(I32 a, I32 b) {
  return {_mm256_xor_si256(a.low, b.low), _mm256_xor_si256(a.high, b.high)};
}
template <int Bits>
I32 shift_left(I32 x) {
  return {_mm256_slli_epi32(x.low, Bits), _mm256_slli_epi32(x.high, Bits)};
}

inline I32 shift_right(I32 x, I32 counts) {
  return {_mm256_srlv_epi32(x.low, counts.low), _mm256_srlv_epi32(x.high, counts.high)};
}

inline void store_bytes(uint8_t* to, I32 first, I32 second, uint8_t flip) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(first.low, first.high),
                                           _mm256_packs_epi32(second.low, second.high));
  const __m256i ordered =
      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  store_256(to, _mm256_xor_si256(ordered, _mm256_set1_epi8(static_cast<char>(flip))));
}

template <int Distance>
F32 swap_lanes(F32 x) {
  if constexpr (Distance == 8) {
    return {x.high, x.low};
  } else if constexpr (Distance == 4) {
    return {_mm256_permute2f128_ps(x.low, x.low, 1), _mm256_permute2f128_ps(x.high, x.high, 1)};
  } else {
    constexpr int kOrder = Distance == 1 ? 0xB1 : 0x4E;
    return {_mm256_shuffle_ps(x.low, x.low, kOrder), _mm256_shuffle_ps(x.high, x.high, kOrder)};
  }
}
inline F32 look_up(F32 table, I32 indices) {
  const auto eight = [=](__m256i own) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.low, own),
                            _mm256_permutevar8x32_ps(table.high, own),
                            _mm256_castsi256_ps(_mm256_slli_epi32(own, 28)));
  };
  return {eight(indices.low), eight(indices.high)};
}

inline I32 load_byte_table(const uint8_t* from) {
  const __m256i twice = _mm256_broadcastsi128_si256(load_128(from));
  return {twice, twice};
}
// One register serves both halves.
inline I32 look_up_bytes(I32 table, I32 indices) {
  return {_mm256_shuffle_epi8(table.low, indices.low),
          _mm256_shuffle_epi8(table.low, indices.high)};
}
inline I32 select_bytes(I32 flags, I32 yes, I32 no) {
  return {_mm256_blendv_epi8(no.low, yes.low, flags.low),
          _mm256_blendv_epi8(no.high, yes.high, flags.high)};
}
inline I32 clear_flagged_bytes(I32 flags, I32 same) { return look_up_bytes(same, flags); }

inline F32 nan_to_zero(F32 x) {
  return {_mm256_and_ps(x.low, _mm256_cmp_ps(x.low, x.low, _CMP_ORD_Q)),
          _mm256_and_ps(x.high, _mm256_cmp_ps(x.high, x.high, _CMP_ORD_Q))};
}

inline I32 to_int(F32 x) { return {_mm256_cvtps_epi32(x.low), _mm256_cvtps_epi32(x.high)}; }
inline F32 to_float(I32 x) { return {_mm256_cvtepi32_ps(x.low), _mm256_cvtepi32_ps(x.high)}; }
inline I32 bits_of(F32 x) { return {_mm256_castps_si256(x.low), _mm256_castps_si256(x.high)}; }
inline F32 from_bits(I32 x) { return {_mm256_castsi256_ps(x.low), _mm256_castsi256_ps(x.high)}; }

inline float reduce_add(F32 x) { return reduce_add_8(_mm256_add_ps(x.low, x.high)); }
inline float reduce_max(F32 x) { return reduce_max_8(_mm256_max_ps(x.low, x.high)); }

using WeightQuads = I32;
using CodeQuad = __m256i;

inline WeightQuads load_weight_quads(const int8_t* from) {
  return {load_256(from), load_256(from + 32)};
}
template <int64_t Quad>
CodeQuad splat_code_quad(const uint8_t* step) {
  return _mm256_set1_epi32(load_32(step + 4 * Quad));
}

// Adds to a lane the products of its two int16 by int16.
inline __m256i add_word_products(__m256i sums, __m256i codes, __m256i weights);

using WordPairs = I32;

inline WordPairs load_word_pairs(const int16_t* from) {
  return {load_256(from), load_256(from + kLanes)};
}
inline WordPairs load_word_pairs(const int8_t* from) {
  return {_mm256_cvtepi8_epi16(load_128(from)), _mm256_cvtepi8_epi16(load_128(from + kLanes))};
}
inline I32 add_word_products(I32 sums, const int16_t* pair, WordPairs columns) {
  const __m256i words = _mm256_set1_epi32(load_32(pair));
  return {add_word_products(sums.low, words, columns.low),
          add_word_products(sums.high, words, columns.high)};
}

inline I32 add_pair_products(I32 sums, const uint8_t* a, const uint8_t* b, const int16_t* weights) {
  // With the bytes in both halves, no shuffle has to cross between them, which is slow.
  const __m256i first = _mm256_broadcastsi128_si256(load_128(a));
  const __m256i second = _mm256_broadcastsi128_si256(load_128(b));
  const __m256i widen =
      _mm256_or_si256(_mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
                      _mm256_set1_epi16(INT16_MIN));
  const __m256i low = _mm256_shuffle_epi8(_mm256_unpacklo_epi8(first, second), widen);
  const __m256i high = _mm256_shuffle_epi8(_mm256_unpackhi_epi8(first, second), widen);
  return {add_word_products(sums.low, low, load_256(weights)),
          add_word_products(sums.high, high, load_256(weights + kLanes))};
}

}  // namespace samebits::SAMEBITS_ISA
