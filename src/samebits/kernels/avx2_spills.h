// Makes AVX2's fast, saturating product exact.
//
// Packing takes out of the panels the few pairs of weights whose products could overflow int16
// (2 to 3% of a trained layer's). Here they are multiplied in 32 bits. The pairs are scattered over
// the columns, so the lanes run over the rows instead, and the sums are transposed at the end.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int64_t kSpillLanes = 8;

inline int64_t spill_vectors(int64_t rows) { return (rows + kSpillLanes - 1) / kSpillLanes; }

inline void transpose_code_pairs(const uint8_t* codes, int64_t stride, int64_t rows, int64_t depth,
                                 int32_t* pairs) {
  const int64_t padded_rows = spill_vectors(rows) * kSpillLanes;
  for (int64_t first = 0; first < rows; first += kSpillLanes) {
    for (int64_t k = 0; k < depth; k += 2 * kSpillLanes) {
      alignas(32) int32_t block[kSpillLanes * kSpillLanes];
#pragma GCC unroll 8
      for (int64_t row = 0; row < kSpillLanes; ++row) {
        const __m256i wide =
            _mm256_cvtepu8_epi16(load_128(codes + smaller(first + row, rows - 1) * stride + k));
        store_256(block + row * kSpillLanes,
                  _mm256_sub_epi16(wide, _mm256_set1_epi16(kCodeOffset)));
      }
      transpose_8x8(block, kSpillLanes, pairs + k / 2 * padded_rows + first, padded_rows);
    }
  }
}

template <int Vectors>
void sum_spills(const Int8Product& product, int64_t panel, int32_t* sums) {
  constexpr int64_t kRows = Vectors * kSpillLanes;
  alignas(32) int32_t by_column[kPanelColumns * kRows];
#pragma GCC unroll 128
  for (int64_t i = 0; i < kPanelColumns * kRows; i += kSpillLanes) {
    store_256(by_column + i, _mm256_setzero_si256());
  }
  const SpilledPair* spills = product.spills;
  const uint8_t* columns = product.spill_columns;
  const int32_t* code_pairs = product.code_pairs;
  const int64_t end = product.spill_starts[panel + 1];
  for (int64_t i = product.spill_starts[panel]; i < end; ++i) {
    int16_t both = 0;
    __builtin_memcpy(&both, spills[i].weights, sizeof(both));
    const __m256i weights = _mm256_cvtepi8_epi16(_mm_set1_epi16(both));
    const int32_t* codes = code_pairs + spills[i].pair * kRows;
    int32_t* column = by_column + columns[i] * kRows;
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; row += kSpillLanes) {
      const __m256i products = _mm256_madd_epi16(weights, load_256(codes + row));
      store_256(column + row, _mm256_add_epi32(products, load_256(column + row)));
    }
  }
  for (int64_t row = 0; row < kRows; row += kSpillLanes) {
    for (int64_t column = 0; column < kPanelColumns; column += kSpillLanes) {
      transpose_8x8(by_column + column * kRows + row, kRows, sums + row * kPanelColumns + column,
                    kPanelColumns);
    }
  }
}

// sums[rows][16] = what one panel's spilled pairs contribute
inline void sum_spills(const Int8Product& product, int64_t panel, int32_t* sums) {
  with_count<kBlockRows / kSpillLanes>(spill_vectors(product.rows), [&](auto vectors) {
    sum_spills<decltype(vectors)::value>(product, panel, sums);
  });
}

}  // namespace samebits::SAMEBITS_ISA
