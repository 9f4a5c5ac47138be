// The int8 matrix product. Its sums are exact, so their order is free.
#pragma once
#include "samebits/kernels/int8_finish.h"

namespace samebits::SAMEBITS_ISA {

struct Int8Tile {
  const uint8_t* codes;
  int64_t code_stride;
  const int8_t* panels;
  int64_t quads;
  // Each tile fetches its share of the next panels, so that their arrival is spread evenly.
  const int8_t* prefetch;
  int64_t prefetch_step;
  int32_t* sums;  // [rows][kInt8TileWidth]
  const int32_t* column_sums;
};

template <int Quad, int Rows, int Panels>
[[gnu::always_inline]] inline void add_quad(I32 (&tile)[Rows][Panels], const uint8_t* codes,
                                            int64_t code_stride, const int8_t* panels,
                                            int64_t panel_stride) {
  WeightQuads weights[Panels];
#pragma GCC unroll 4
  for (int panel = 0; panel < Panels; ++panel) {
    weights[panel] = load_weight_quads(panels + Quad * kQuadBytes + panel * panel_stride);
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const auto quad = splat_code_quad<Quad>(codes + row * code_stride);
#pragma GCC unroll 4
    for (int panel = 0; panel < Panels; ++panel) {
      tile[row][panel] = add_quad_products(tile[row][panel], quad, weights[panel]);
    }
  }
}

template <int Rows, int Panels>
[[gnu::noinline]] void int8_tile(const Int8Tile& job) {
  I32 tile[Rows][Panels];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Panels; ++i) {
    tile[i / Panels][i % Panels] = splat(0);
    if constexpr (kMultipliesSignedCodes) {
      // What the products will lack, so that the sums are those of the unsigned codes.
      tile[i / Panels][i % Panels] =
          splat(kCodeOffset) * load(job.column_sums + i % Panels * kPanelColumns);
    }
  }
  const int8_t* prefetch = job.prefetch;
  const int8_t* panels = job.panels;
  const uint8_t* codes = job.codes;
  const int64_t panel_stride = job.quads * kQuadBytes;
  for (const int8_t* end = panels + panel_stride; panels < end;) {
    __builtin_prefetch(prefetch, 0, 2);
    prefetch += job.prefetch_step;
    // Written out, because g++ 12 does not unroll a loop here.
    static_assert(kQuadsPerStep == 4);
    add_quad<0>(tile, codes, job.code_stride, panels, panel_stride);
    add_quad<1>(tile, codes, job.code_stride, panels, panel_stride);
    add_quad<2>(tile, codes, job.code_stride, panels, panel_stride);
    add_quad<3>(tile, codes, job.code_stride, panels, panel_stride);
    codes += kQuadsPerStep * kQuad;
    panels += kQuadsPerStep * kQuadBytes;
  }
  int32_t* sums = job.sums;
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Panels; ++i) {
    store(sums + i / Panels * kInt8TileWidth + i % Panels * kPanelColumns,
          tile[i / Panels][i % Panels]);
  }
}

inline void multiply_int8_panels(const Int8Product& product, int64_t column, int64_t panels,
                                 int32_t* sums) {
  const int8_t* weights = product.panels + column * product.quads * kQuad;
  const bool is_last = column + kInt8TileWidth >= product.columns;
  const int8_t* next = is_last ? weights : weights + panels * product.quads * kQuadBytes;
  const int64_t tiles = (product.rows + kInt8TileRows - 1) / kInt8TileRows;
  const int64_t step = smaller(kQuadBytes, panels * kQuadBytes * kQuadsPerStep / tiles);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t row = tile * kInt8TileRows;
    const Int8Tile job{product.codes + row * product.code_stride,
                       product.code_stride,
                       weights,
                       product.quads,
                       next + tile * step * product.quads / kQuadsPerStep,
                       step,
                       sums + row * kInt8TileWidth,
                       product.column_sums + column};
    with_count<kInt8TilePanels>(panels, [&](auto width) {
      with_count<kInt8TileRows>(product.rows - row, [&](auto height) {
        int8_tile<decltype(height)::value, decltype(width)::value>(job);
      });
    });
  }
}

inline void int8_product(const Int8Product& product) {
  alignas(64) int32_t sums[kBlockRows * kInt8TileWidth];
  for (int64_t column = 0; column < product.columns; column += kInt8TileWidth) {
    const int64_t panels = vectors_for(smaller(kInt8TileWidth, product.columns - column));
    multiply_int8_panels(product, column, panels, sums);
    for (int64_t panel = 0; panel < panels; ++panel) {
      at_panel(column + panel * kLanes, product.columns, [&](auto at) {
        finish_int8_panel(product, sums + panel * kLanes, at, [](int32_t) { return 0; });
      });
    }
  }
}

// One tile, on operands that stay in the first-level cache.
inline int64_t int8_peak(int64_t rounds) {
  constexpr int64_t kPanelBytes = 16384;
  constexpr int64_t kDepth = kPanelBytes / kInt8TileWidth;
  alignas(64) uint8_t codes[kInt8TileRows * kDepth] = {};
  alignas(64) int8_t panels[kPanelBytes] = {};
  alignas(64) int32_t sums[kInt8TileRows * kInt8TileWidth] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    int8_tile<kInt8TileRows, kInt8TilePanels>(
        {codes, kDepth, panels, kDepth / kQuad, panels, 0, sums, sums});
    asm volatile("" : : "r"(sums), "r"(codes), "r"(panels) : "memory");
  }
  return rounds * 2 * kInt8TileRows * kInt8TileWidth * kDepth;
}

}  // namespace samebits::SAMEBITS_ISA
