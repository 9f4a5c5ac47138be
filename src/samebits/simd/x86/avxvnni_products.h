// The integer products with AVX-VNNI: AVX-512's dot products on AVX2's registers.
#pragma once
#include "samebits/simd/x86/avx2.h"

namespace samebits::SAMEBITS_ISA {

// Twelve independent sums hide the instruction's latency, and leave three registers for operands.
inline constexpr int kInt8TileRows = 6;

inline __m256i add_byte_products(__m256i sums, __m256i codes, __m256i weights) {
  return _mm256_dpbusd_avx_epi32(sums, codes, weights);
}

inline I32 add_quad_products(I32 sums, CodeQuad codes, WeightQuads weights) {
  return {add_byte_products(sums.low, codes, weights.low),
          add_byte_products(sums.high, codes, weights.high)};
}

inline constexpr bool kNarrowSumsAre16Bits = false;
inline constexpr bool kNarrowWeightsHave8Bits = true;
inline I32 add_narrow_products(I32 sums, const int8_t* codes, I32 weights) {
  const __m256i quad = _mm256_set1_epi32(load_32(codes));
  return {add_byte_products(sums.low, weights.low, quad),
          add_byte_products(sums.high, weights.high, quad)};
}
inline I32 narrow_sums(I32 sums) { return sums; }

inline __m256i add_word_products(__m256i sums, __m256i codes, __m256i weights) {
  return _mm256_dpwssd_avx_epi32(sums, codes, weights);
}

}  // namespace samebits::SAMEBITS_ISA
