// The 256-bit pieces that the AVX2 and AVX-512 vector types share. The includer supplies the
// intrinsics and SAMEBITS_ISA, so that each instruction set compiles a copy of its own.
#pragma once
#include <cstdint>

namespace samebits::SAMEBITS_ISA {

// The halving tree from 8 lanes down.
template <typename Combine>
float reduce_8(__m256 x, Combine combine) {
  const __m128 four = combine(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  const __m128 two = combine(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(combine(two, _mm_movehdup_ps(two)));
}
inline float reduce_add_8(__m256 x) {
  return reduce_8(x, [](__m128 a, __m128 b) { return _mm_add_ps(a, b); });
}
inline float reduce_max_8(__m256 x) {
  return reduce_8(x, [](__m128 a, __m128 b) { return _mm_max_ps(a, b); });
}

inline __m128i load_128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
inline __m256i load_256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
inline void store_128(void* to, __m128i x) { _mm_storeu_si128(static_cast<__m128i*>(to), x); }
inline void store_256(void* to, __m256i x) { _mm256_storeu_si256(static_cast<__m256i*>(to), x); }

inline int32_t load_32(const void* from) {
  int32_t word = 0;
  __builtin_memcpy(&word, from, sizeof(word));
  return word;
}

// Transposes the 4 x 4 block in each 128-bit half of four registers.
inline void transpose_halves(__m256i (&rows)[4]) {
  const __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]);
  const __m256i high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
  const __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]);
  const __m256i high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
  rows[0] = _mm256_unpacklo_epi64(low01, low23);
  rows[1] = _mm256_unpackhi_epi64(low01, low23);
  rows[2] = _mm256_unpacklo_epi64(high01, high23);
  rows[3] = _mm256_unpackhi_epi64(high01, high23);
}

template <typename T>
[[gnu::always_inline]] inline void transpose_8x8(const T* from, int64_t from_stride, T* to,
                                                 int64_t to_stride) {
#pragma GCC unroll 2
  for (int column = 0; column < 8; column += 4) {
    __m256i rows[4];
#pragma GCC unroll 4
    for (int row = 0; row < 4; ++row) {
      const __m256i upper = _mm256_castsi128_si256(load_128(from + row * from_stride + column));
      rows[row] =
          _mm256_inserti128_si256(upper, load_128(from + (row + 4) * from_stride + column), 1);
    }
    transpose_halves(rows);
#pragma GCC unroll 4
    for (int row = 0; row < 4; ++row) {
      store_256(to + (column + row) * to_stride, rows[row]);
    }
  }
}

}  // namespace samebits::SAMEBITS_ISA
