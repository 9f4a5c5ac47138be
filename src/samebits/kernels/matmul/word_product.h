// Products of int16 by int16 or int8. The caller has made sure that the sums fit in int32, or that
// they may wrap.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

// sums[rows][panels x 16] = words x a matrix in pieces of [16 columns][2], added to what they hold
// if it `continues`. An odd number of rows needs room for one more.
struct WordProduct {
  const int16_t* words;
  int64_t words_stride;
  int64_t rows;
  int64_t pairs;
  int64_t panels;
  int64_t pair_stride;
  int32_t* sums;
  int64_t sums_stride;
  bool continues;
  // The first rows fetch what lies this many bytes after each part of the matrix.
  int64_t ahead;
  int64_t panel_stride = 2 * kPanelColumns;
};

template <int Rows, int Panels, typename Code>
[[gnu::noinline, gnu::flatten]] void word_pair_tile(const WordProduct& product, const Code* matrix,
                                                    int64_t row, int64_t panel) {
  const int64_t stride = product.words_stride;
  const int64_t sums_stride = product.sums_stride;
  const int64_t ahead = row == 0 ? product.ahead : 0;
  const int16_t* words = product.words + row * stride;
  int32_t* const sums = product.sums + row * sums_stride + panel * kLanes;
  const auto sums_at = [=](int i) {
    return sums + i / Panels * sums_stride + i % Panels * kPanelColumns;
  };
  I32 tile[Rows * Panels];
  unrolled<Rows * Panels>([&]<int I>(Count<I>) { tile[I] = splat(0); });
  const int64_t panel_stride = product.panel_stride;
  const int64_t pair_stride = product.pair_stride;
  matrix += panel * panel_stride;
  for (const int16_t* end = words + 2 * product.pairs; words < end; words += 2) {
    WordPairs columns[Panels];
    unrolled<Panels>([&]<int I>(Count<I>) {
      const Code* own = matrix + I * panel_stride;
      __builtin_prefetch(reinterpret_cast<const char*>(own) + ahead, 0, 2);
      columns[I] = load_word_pairs(own);
    });
    unrolled<Rows * Panels>([&]<int I>(Count<I>) {
      tile[I] = add_word_products(tile[I], words + I / Panels * stride, columns[I % Panels]);
    });
    matrix += pair_stride;
  }
  if (product.continues) {
    unrolled<Rows * Panels>(
        [&]<int I>(Count<I>) { store(sums_at(I), load(sums_at(I)) + tile[I]); });
  } else {
    unrolled<Rows * Panels>([&]<int I>(Count<I>) { store(sums_at(I), tile[I]); });
  }
}

template <int Panels = kInt8TilePanels, typename Code>
void multiply_words(const WordProduct& product, const Code* matrix, int64_t panel = 0) {
  for (; panel + Panels <= product.panels; panel += Panels) {
    for (int64_t row = 0; row < product.rows; row += kFloatTileRows) {
      with_count<kFloatTileRows / 2>((product.rows - row + 1) / 2, [&]<int Twos>(Count<Twos>) {
        word_pair_tile<2 * Twos, Panels>(product, matrix, row, panel);
      });
    }
  }
  if constexpr (Panels > 1) {
    multiply_words<Panels / 2>(product, matrix, panel);
  }
}

}  // namespace samebits::SAMEBITS_ISA
