// The float32 matrix product: one ascending chain of fused multiply-adds for each output.
#pragma once
#include "samebits/kernels/matmul/epilogue.h"

namespace samebits::SAMEBITS_ISA {

struct FloatPanels {
  const float* data;
  int64_t stride;  // from one panel to the next
  int64_t count;
};

// Each tile fetches its share of the next panels, so that their arrival is spread evenly.
struct Lookahead {
  const float* first;
  int64_t step;  // for each two of the depth
};

template <int Rows, int Panels>
[[gnu::noinline]] void float_tile(StridedRows input, int64_t depth, FloatPanels panels,
                                  Lookahead ahead, float* sums, int64_t sums_stride) {
  F32 tile[Rows][Panels];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Panels; ++i) {
    tile[i / Panels][i % Panels] = splat(0.0F);
  }
  const auto add = [&](int64_t k) __attribute__((always_inline)) {
    F32 weights[Panels];
#pragma GCC unroll 4
    for (int panel = 0; panel < Panels; ++panel) {
      weights[panel] = load(panels.data + panel * panels.stride + k * kLanes);
    }
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const F32 x = splat(input.data[row * input.stride + k]);
#pragma GCC unroll 4
      for (int panel = 0; panel < Panels; ++panel) {
        tile[row][panel] = fma(x, weights[panel], tile[row][panel]);
      }
    }
  };
  int64_t k = 0;
  for (; k + 2 <= depth; k += 2, ahead.first += ahead.step) {
    __builtin_prefetch(ahead.first, 0, 2);
    add(k);
    add(k + 1);
  }
  if (k < depth) {
    add(k);
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Panels; ++i) {
    store(sums + i / Panels * sums_stride + i % Panels * kPanelColumns,
          tile[i / Panels][i % Panels]);
  }
}

// sums[rows][panels.count x 16] = input x panels
inline void multiply_panels(StridedRows input, int64_t rows, int64_t depth, FloatPanels panels,
                            float* sums, int64_t sums_stride) {
  for (int64_t panel = 0; panel < panels.count; panel += kFloatTilePanels) {
    const FloatPanels group{panels.data + panel * panels.stride, panels.stride,
                            panels.count - panel};
    const int64_t step =
        smaller(kLanes, int64_t{2} * kLanes * kFloatTilePanels * kFloatTileRows / rows);
    for (int64_t row = 0; row < rows; row += kFloatTileRows) {
      const Lookahead ahead{
          group.data + kFloatTilePanels * group.stride + row / kFloatTileRows * step * (depth / 2),
          step};
      with_count<kFloatTilePanels>(group.count, [&](auto width) {
        with_count<kFloatTileRows>(rows - row, [&](auto height) {
          float_tile<decltype(height)::value, decltype(width)::value>(
              {input.data + row * input.stride, input.stride}, depth, group, ahead,
              sums + row * sums_stride + panel * kLanes, sums_stride);
        });
      });
    }
  }
}

inline void float_product(const FloatProduct& product) {
  static_assert(kFloatTilePanels == kBundleVectors);
  alignas(64) float sums[kBlockRows * kBundleLanes];
  for (int64_t column = 0; column < product.columns; column += kBundleLanes) {
    const FloatPanels panels{product.panels + column * product.depth, product.depth * kLanes,
                             vectors_for(smaller(kBundleLanes, product.columns - column))};
    multiply_panels({product.input, product.input_stride}, product.rows, product.depth, panels,
                    sums, kBundleLanes);
    finish_floats(product.epilogue, product.rows, column, product.columns, sums);
  }
}

}  // namespace samebits::SAMEBITS_ISA
