// The integer products with AVX-VNNI: AVX-512's dot products on AVX2's registers.
#pragma once
#include "samebits/simd/avx2.h"

namespace samebits::SAMEBITS_ISA {

// Twelve independent sums hide the instruction's latency, and leave three registers for operands.
inline constexpr int kInt8TileRows = 6;
inline constexpr bool kPairsSaturate = false;

inline __m256i add_byte_products(__m256i sums, __m256i codes, __m256i weights) {
  return _mm256_dpbusd_avx_epi32(sums, codes, weights);
}

inline __m256i add_word_products(__m256i sums, __m256i codes, __m256i weights) {
  return _mm256_dpwssd_avx_epi32(sums, codes, weights);
}

}  // namespace samebits::SAMEBITS_ISA
