// The integer products with AVX2 alone.
#pragma once
#include "samebits/simd/x86/avx2.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kInt8TileRows = 4;

inline constexpr bool kNarrowSumsAre16Bits = true;
inline constexpr bool kNarrowWeightsHave8Bits = false;
inline I32 add_narrow_products(I32 sums, const int8_t* codes, I32 weights) {
  const __m256i quad = _mm256_set1_epi32(load_32(codes));
  const auto add = [=](__m256i words, __m256i bytes) {
    words = _mm256_add_epi16(words, _mm256_maddubs_epi16(bytes, quad));
    asm("" : "+x"(words));  // keeps g++ from regrouping the additions
    return words;
  };
  return {add(sums.low, weights.low), add(sums.high, weights.high)};
}

inline I32 narrow_sums(I32 sums) {
  const __m256i ones = _mm256_set1_epi16(1);
  return {_mm256_madd_epi16(sums.low, ones), _mm256_madd_epi16(sums.high, ones)};
}

inline void keep_order(I32& sums) { asm("" : "+x"(sums.low), "+x"(sums.high)); }

inline __m256i add_word_products(__m256i sums, __m256i codes, __m256i weights) {
  return _mm256_add_epi32(sums, _mm256_madd_epi16(codes, weights));
}

}  // namespace samebits::SAMEBITS_ISA
