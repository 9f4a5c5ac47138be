// AVX2's other exact product: codes and weights widened to 16 bits. Its loop is slower than the
// saturating one, and it has nothing to add afterwards, which wins for short rows and large weights.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kWordTileRows = 6;

inline void widen_codes(const uint8_t* codes, int64_t stride, int64_t rows, int64_t depth, int16_t* words) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < depth; k += kLanes) {
      store_256(words + row * depth + k, _mm256_cvtepu8_epi16(load_128(codes + row * stride + k)));
    }
  }
}

template <int Rows>
[[gnu::always_inline]] inline void word_tile(const int16_t* codes, int64_t stride, int64_t pairs, const int16_t* weights, int32_t* sums) {
  I32 tile[Rows];
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
    tile[row] = splat(0);
  }
  const auto add = [](__m256i& sum, __m256i two, __m256i columns) {
    // As in add_byte_products, the intrinsic would make g++ copy the sums around.
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(two, columns)));
  };
#pragma GCC unroll 2
  for (int64_t pair = 0; pair < pairs; ++pair, weights += 2 * kPanelColumns, codes += 2) {
    const __m256i low = load_256(weights);
    const __m256i high = load_256(weights + kPanelColumns);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const __m256i two = _mm256_set1_epi32(load_32(codes + row * stride));
      add(tile[row].low, two, low);
      add(tile[row].high, two, high);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
    store(sums + row * kPanelColumns, tile[row]);
  }
}

// sums[rows][16] = the product with one panel
[[gnu::noinline, gnu::flatten]] inline void multiply_words(const Int8Product& product, int64_t panel, int32_t* sums) {
  const int64_t stride = product.word_stride;
  const int64_t pairs = product.word_pairs;
  const int16_t* weights = product.word_panels + panel * pairs * 2 * kPanelColumns;
  const int16_t* codes = product.code_words;
  for (int64_t row = 0, rows = product.rows; row < rows; row += kWordTileRows) {
    with_count<kWordTileRows>(rows - row, [&](auto height) {
      word_tile<decltype(height)::value>(codes + row * stride, stride, pairs, weights, sums + row * kPanelColumns);
    });
  }
}

}  // namespace samebits::SAMEBITS_ISA
