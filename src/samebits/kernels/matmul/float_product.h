// The float32 matrix product: one ascending chain of fused multiply-adds for each output.
//
// Weights that are smaller than float32 are read in place by few rows. For more, a strip of them is
// widened once into scratch memory. Either way, the bytes are those of widening them all first.
#pragma once
#include "samebits/kernels/matmul/epilogue.h"
#include "samebits/kernels/matmul/weight_reader.h"

namespace samebits::SAMEBITS_ISA {

template <typename Element>
struct PanelsOf {
  const Element* data;
  int64_t stride;  // from one panel to the next
  int64_t count;
};
using FloatPanels = PanelsOf<float>;

// Each tile fetches its share of the next panels, so that their arrival is spread evenly.
struct Lookahead {
  const float* first;
  int64_t step;  // for each two of the depth
};

template <int Rows, int Panels, typename Element>
[[gnu::noinline]] void float_tile(StridedRows input, int64_t depth, PanelsOf<Element> panels,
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
      weights[panel] = load_weights(panels.data + panel * panels.stride + k * kLanes);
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

// sums[rows][panels.count x 16] = input x panels. Meanwhile it fetches the memory at `next`, or
// else the panels that follow.
inline void multiply_panels(StridedRows input, int64_t rows, int64_t depth, FloatPanels panels,
                            float* sums, int64_t sums_stride, const float* next = nullptr) {
  for (int64_t panel = 0; panel < panels.count; panel += kFloatTilePanels) {
    const FloatPanels group{panels.data + panel * panels.stride, panels.stride,
                            panels.count - panel};
    const int64_t step =
        smaller(kLanes, int64_t{2} * kLanes * kFloatTilePanels * kFloatTileRows / rows);
    const float* fetched = next != nullptr ? next : group.data + kFloatTilePanels * group.stride;
    for (int64_t row = 0; row < rows; row += kFloatTileRows) {
      const Lookahead ahead{fetched + row / kFloatTileRows * step * (depth / 2), step};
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

// One tile of 16-bit weights, of the full width.
template <typename Element>
void multiply_halves(const FloatProduct& product, int64_t panel, float* sums) {
  const PackedMatrix& weights = product.weights;
  const PanelsOf<Element> panels{panel_of<Element>(weights, panel), weights.depth * kLanes,
                                 kFloatTilePanels};
  const Lookahead ahead{panel_of<float>(weights, panel + kFloatTilePanels), kLanes};
  with_count<kFloatTileRows>(product.rows, [&]<int Rows>(Count<Rows>) {
    float_tile<Rows, kFloatTilePanels>(product.input, weights.depth, panels, ahead, sums,
                                       kBundleLanes);
  });
}

[[gnu::noinline, gnu::flatten]] inline void multiply_one_row(const float* x,
                                                             const PackedMatrix& weights,
                                                             int64_t panel, float* sums) {
  F32 sum = splat(0.0F);
  for_each_weight(weights, panel, [&](int64_t k, F32 own) { sum = fma(splat(x[k]), own, sum); });
  store(sums, sum);
}

[[gnu::noinline, gnu::flatten]] inline void widen_panel(const PackedMatrix& weights, int64_t panel,
                                                        float* to) {
  for_each_weight(weights, panel, [=](int64_t k, F32 own) { store(to + k * kLanes, own); });
}

// sums[rows][kBundleLanes] = the input times `count` panels, from `panel` on
inline void multiply_strip(const FloatProduct& product, int64_t panel, int64_t count, float* sums) {
  const PackedMatrix& weights = product.weights;
  const int64_t stride = weights.depth * kLanes;
  const bool is_one_tile = product.rows <= kFloatTileRows && count == kFloatTilePanels;
  if (weights.kind == WeightKind::kFloat32) {
    multiply_panels(product.input, product.rows, weights.depth,
                    {panel_of<float>(weights, panel), stride, count}, sums, kBundleLanes);
  } else if (is_one_tile && weights.kind == WeightKind::kFloat16) {
    multiply_halves<Half>(product, panel, sums);
  } else if (is_one_tile && weights.kind == WeightKind::kBFloat16) {
    multiply_halves<BFloat>(product, panel, sums);
  } else if (product.rows == 1) {
    for (int64_t i = 0; i < count; ++i) {
      multiply_one_row(product.input.data, weights, panel + i, sums + i * kLanes);
    }
  } else {
    auto* wide = static_cast<float*>(product.scratch);
    for (int64_t i = 0; i < count; ++i) {
      widen_panel(weights, panel + i, wide + i * stride);
    }
    multiply_panels(product.input, product.rows, weights.depth, {wide, stride, count}, sums,
                    kBundleLanes, panel_of<float>(weights, panel + count));
  }
}

inline void float_product(const FloatProduct& product) {
  static_assert(kFloatTilePanels == kBundleVectors);
  alignas(64) float sums[kBlockRows * kBundleLanes];
  for (int64_t column = 0; column < product.columns; column += kBundleLanes) {
    multiply_strip(product, (product.column + column) / kLanes,
                   vectors_for(smaller(kBundleLanes, product.columns - column)), sums);
    finish_floats(product.epilogue, product.rows, column, product.columns, sums);
  }
}

}  // namespace samebits::SAMEBITS_ISA
