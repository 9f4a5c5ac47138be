// The integer products with AVX2 alone.
#pragma once
#include "samebits/simd/x86/avx2.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kInt8TileRows = 4;

// The sums of two neighbouring products, in 16 bits that saturate and in 32 bits.
inline I32 byte_pair_products(I32 bytes, I32 signed_bytes) {
  return {_mm256_maddubs_epi16(bytes.low, signed_bytes.low),
          _mm256_maddubs_epi16(bytes.high, signed_bytes.high)};
}
inline I32 word_pair_products(I32 a, I32 b) {
  return {_mm256_madd_epi16(a.low, b.low), _mm256_madd_epi16(a.high, b.high)};
}
inline I32 high_bytes(I32 words) {
  return {_mm256_srli_epi16(words.low, 8), _mm256_srli_epi16(words.high, 8)};
}

// With the intrinsics, g++ regroups an unrolled loop's additions and copies every sum around.
inline void add_words(I32& sums, I32 x) {
  asm volatile("vpaddw %1, %0, %0" : "+x"(sums.low) : "x"(x.low));
  asm volatile("vpaddw %1, %0, %0" : "+x"(sums.high) : "x"(x.high));
}
inline void add_doubles(I32& sums, I32 x) {
  asm volatile("vpaddd %1, %0, %0" : "+x"(sums.low) : "x"(x.low));
  asm volatile("vpaddd %1, %0, %0" : "+x"(sums.high) : "x"(x.high));
}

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
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(codes, weights)));
  return sums;
}

}  // namespace samebits::SAMEBITS_ISA
