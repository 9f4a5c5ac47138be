// The avx512vnni backend's own sources, compiled over SIMDe, so that its bytes are checked on a CPU
// with AVX2 alone. FMA is native here: SIMDe's fallback would round twice.
#ifndef __clang__
// g++ 12 crashes in this pass on a struct of one 64-byte vector, unless AVX-512 is enabled.
#pragma GCC optimize("no-tree-sra")
#endif

#define SAMEBITS_ISA emulated_avx512vnni
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

#include <cstdint>

namespace samebits::SAMEBITS_ISA {

// SIMDe 0.7 lacks the conversions and the masked load, so they are spelled out from Intel's manual.
template <typename Result, typename To, typename From, typename Vector>
Result convert_lanes(Vector x) {
  From from[16];
  To to[16];
  static_assert(sizeof(from) == sizeof(Vector) && sizeof(to) == sizeof(Result));
  __builtin_memcpy(from, &x, sizeof(from));
  for (int i = 0; i < 16; ++i) {
    to[i] = static_cast<To>(+from[i]);
  }
  Result result;
  __builtin_memcpy(&result, to, sizeof(to));
  return result;
}

inline __m512 masked_load(__m512 fill, uint16_t mask, const float* from) {
  float lanes[16];
  _mm512_storeu_ps(lanes, fill);
  for (int i = 0; i < 16; ++i) {
    lanes[i] = (mask >> i & 1) != 0 ? from[i] : lanes[i];
  }
  return _mm512_loadu_ps(lanes);
}

// Inlined into every unrolled tile, SIMDe's version would take minutes to compile.
[[gnu::noinline]] inline __m512i byte_products(__m512i sums, __m512i codes, __m512i weights) {
  return simde_mm512_dpbusd_epi32(sums, codes, weights);
}

[[gnu::noinline]] inline __m512i word_products(__m512i sums, __m512i a, __m512i b) {
  return simde_mm512_add_epi32(sums, simde_mm512_madd_epi16(a, b));
}

inline __m512 widened_halves(__m256i x) {
  const __m256 converted[2] = {_mm256_cvtph_ps(_mm256_castsi256_si128(x)),
                               _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))};
  return _mm512_loadu_ps(converted);
}

inline __m512i rounded_to_int(__m512 x) {
  __m256 halves[2];
  __builtin_memcpy(halves, &x, sizeof(x));
  const __m256i converted[2] = {_mm256_cvtps_epi32(halves[0]), _mm256_cvtps_epi32(halves[1])};
  return _mm512_loadu_si512(converted);
}

}  // namespace samebits::SAMEBITS_ISA

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi16_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_mask_loadu_ps
#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 byte_products
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32 word_products
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps widened_halves
#define _mm512_cvtepi8_epi32 convert_lanes<__m512i, int32_t, int8_t>
#define _mm512_cvtepu8_epi32 convert_lanes<__m512i, int32_t, uint8_t>
#define _mm512_cvtepi16_epi32 convert_lanes<__m512i, int32_t, int16_t>
#define _mm512_cvtepu16_epi32 convert_lanes<__m512i, int32_t, uint16_t>
#define _mm512_cvtepi32_epi16 convert_lanes<__m256i, uint16_t, int32_t>
#define _mm512_cvtepi32_epi8 convert_lanes<__m128i, uint8_t, int32_t>
#define _mm512_cvtepi32_ps convert_lanes<__m512, float, int32_t>
#define _mm512_cvtps_epi32 rounded_to_int
#define _mm512_mask_loadu_ps masked_load
// NOLINTEND(bugprone-reserved-identifier)

// With SIMDe's long functions inlined into every unrolled loop, this would compile for ten minutes.
#define flatten nothrow
#include "samebits/simd/x86/avx512vnni_products.h"
// The kernels come after the vector types that they are written on.
#include "samebits/kernels/matmul/int8_product.h"
#include "samebits/kernels/table.h"
#include "samebits/kernels/wide_depthwise.h"

namespace samebits::SAMEBITS_ISA {

extern constinit const Kernels kTable = with_wide_depthwise(make_table("avx512vnni-emulated"));

}  // namespace samebits::SAMEBITS_ISA
