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

// Where a product's sums go. With a bias they are finished while they are in registers, and their
// stores then wait for memory behind the next tile's work.
struct FloatSums {
  float* data;
  int64_t stride;
  const float* bias = nullptr;
  const float* residual = nullptr;
  Bounds bounds = {};
};

// Tiles read this in place: a copy would wait for the last tile's stores.
template <typename Element>
struct FloatTiles {
  StridedRows input;
  int64_t depth;
  PanelsOf<Element> panels;
  // Each tile fetches its share of the next panels, so that their arrival is spread evenly.
  int64_t fetch_step;  // for each two of the depth
  FloatSums sums;
};

template <int Rows, int Panels, typename Element>
[[gnu::noinline, gnu::flatten]] void float_tile(const FloatTiles<Element>& job, int64_t row,
                                                int64_t panel, const float* fetched) {
  const int64_t corner = row * job.sums.stride + panel * kLanes;
  const auto place = [stride = job.sums.stride](int i) {
    return i / Panels * stride + i % Panels * kPanelColumns;
  };
  const float* residual = job.sums.residual != nullptr ? job.sums.residual + corner : nullptr;
  if (residual != nullptr) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Panels; ++i) {
      __builtin_prefetch(residual + place(i));
    }
  }
  F32 tile[Rows * Panels];
  unrolled<Rows * Panels>([&]<int I>(Count<I>) { tile[I] = splat(0.0F); });
  const int64_t input_stride = job.input.stride;
  const int64_t panel_stride = job.panels.stride;
  const float* input = job.input.data + row * input_stride;
  const Element* panels = job.panels.data + panel * panel_stride;
  const auto add = [&](int64_t k) {
    F32 weights[Panels];
    unrolled<Panels>([&]<int I>(Count<I>) {
      weights[I] = load_weights(panels + I * panel_stride + k * kLanes);
    });
    unrolled<Rows * Panels>([&]<int I>(Count<I>) {
      tile[I] = fma(splat(input[I / Panels * input_stride + k]), weights[I % Panels], tile[I]);
    });
  };
  int64_t k = 0;
  for (const int64_t depth = job.depth, step = job.fetch_step; k + 2 <= depth;
       k += 2, fetched += step) {
    __builtin_prefetch(fetched, 0, 2);
    add(k);
    add(k + 1);
  }
  if (k < job.depth) {
    add(k);
  }
  float* const sums = job.sums.data + corner;
  if (job.sums.bias == nullptr) {
    unrolled<Rows * Panels>([&]<int I>(Count<I>) { store(sums + place(I), tile[I]); });
    return;
  }
  const float* bias = job.sums.bias + panel * kLanes;
  const F32 low = splat(job.sums.bounds.low);
  const F32 high = splat(job.sums.bounds.high);
  unrolled<Rows * Panels>([&]<int I>(Count<I>) {
    const F32 y = tile[I] + load(bias + I % Panels * kPanelColumns);
    store(sums + place(I),
          min(high, max(low, residual != nullptr ? y + load(residual + place(I)) : y)));
  });
}

// sums[rows][panels.count x 16] = input x panels. Meanwhile it fetches the memory at `next`, or
// else the panels that follow.
[[gnu::flatten]] inline void multiply_panels(StridedRows input, int64_t rows, int64_t depth,
                                             FloatPanels panels, const FloatSums& sums,
                                             const float* next = nullptr) {
  const int64_t step =
      smaller(kLanes, int64_t{2} * kLanes * kFloatTilePanels * kFloatTileRows / rows);
  const FloatTiles<float> job{input, depth, panels, step, sums};
  for (int64_t panel = 0; panel < panels.count; panel += kFloatTilePanels) {
    const float* fetched =
        next != nullptr ? next : panels.data + (panel + kFloatTilePanels) * panels.stride;
    for (int64_t row = 0, height = 0; row < rows; row += height, fetched += step * (depth / 2)) {
      height = tile_height(rows - row, kFloatTileRows);
      with_count<kFloatTilePanels>(panels.count - panel, [&]<int Panels>(Count<Panels>) {
        with_count<kFloatTileRows>(height, [&]<int Rows>(Count<Rows>) {
          float_tile<Rows, Panels>(job, row, panel, fetched);
        });
      });
    }
  }
}

// One tile of 16-bit weights, of the full width.
template <typename Element>
void multiply_halves(const FloatProduct& product, int64_t panel, float* sums) {
  const PackedMatrix& weights = product.weights;
  const FloatTiles<Element> job{
      product.input,
      weights.depth,
      {panel_of<Element>(weights, panel), weights.depth * kLanes, kFloatTilePanels},
      kLanes,
      {sums, kBundleLanes}};
  with_count<kFloatTileRows>(product.rows, [&]<int Rows>(Count<Rows>) {
    float_tile<Rows, kFloatTilePanels>(job, 0, 0,
                                       panel_of<float>(weights, panel + kFloatTilePanels));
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
                    {panel_of<float>(weights, panel), stride, count}, {sums, kBundleLanes});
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
    multiply_panels(product.input, product.rows, weights.depth, {wide, stride, count},
                    {sums, kBundleLanes}, panel_of<float>(weights, panel + count));
  }
}

inline void float_product(const FloatProduct& product) {
  static_assert(kFloatTilePanels == kBundleVectors);
  alignas(64) float sums[kBlockRows * kBundleLanes];
  const Epilogue& epilogue = product.epilogue;
  int64_t column = 0;
  if (product.weights.kind == WeightKind::kFloat32 && epilogue.bias != nullptr &&
      epilogue.activation == Unary::kIdentity) {
    column = product.columns % kLanes == 0 ? product.columns
                                           : product.columns / kBundleLanes * kBundleLanes;
    multiply_panels(product.input, product.rows, product.weights.depth,
                    {panel_of<float>(product.weights, product.column / kLanes),
                     product.weights.depth * kLanes, column / kLanes},
                    {epilogue.output, epilogue.output_stride, epilogue.bias, epilogue.residual,
                     epilogue.bounds});
  }
  for (; column < product.columns; column += kBundleLanes) {
    multiply_strip(product, (product.column + column) / kLanes,
                   vectors_for(smaller(kBundleLanes, product.columns - column)), sums);
    finish_floats(product.epilogue, product.rows, column, product.columns, sums);
  }
}

}  // namespace samebits::SAMEBITS_ISA
