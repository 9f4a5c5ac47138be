// The int8 matrix product. Its sums are exact, so their order is free.
#pragma once
#include "samebits/kernels/matmul/int8_endings.h"

namespace samebits::SAMEBITS_ISA {

// For packing.h: this product reads the default panels as they are, and needs no scratch.
inline constexpr uint8_t kStoredFlip = 0;
inline constexpr int64_t kStoredDepth = kQuad;
inline int64_t int8_notes_bytes(const PackedMatrix& /*matrix*/) { return 0; }
inline void note_int8_panel(const PackedMatrix& /*matrix*/, int64_t /*panel*/) {}
inline void finish_packing(const PackedMatrix& /*matrix*/) {}
inline int64_t int8_scratch_bytes(const PackedMatrix& /*matrix*/, int64_t /*rows*/) { return 0; }

struct Int8Tile {
  const uint8_t* codes;
  int64_t code_stride;
  const int8_t* panels;
  int64_t quads;
  // Each tile fetches its share of the next panels, so that their arrival is spread evenly.
  const int8_t* prefetch;
  int64_t prefetch_step;  // for each quad
  int64_t row;
};

template <int Quad, int Rows, int Panels>
[[gnu::always_inline]] inline void add_quad(I32 (&tile)[Rows][Panels], const uint8_t* codes,
                                            int64_t code_stride, const int8_t* panels,
                                            int64_t panel_stride, const int8_t* prefetch) {
  __builtin_prefetch(prefetch, 0, 2);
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

template <int Rows, int Panels, typename Ending>
[[gnu::noinline, gnu::flatten]] void int8_tile(const Int8Tile& job, const Ending& ending) {
  I32 tile[Rows][Panels];
  unrolled<Rows * Panels>([&]<int I>(Count<I>) {
    tile[I / Panels][I % Panels] = ending.start(job.row + I / Panels, I % Panels);
  });
  const int8_t* prefetch = job.prefetch;
  const int64_t step = job.prefetch_step;
  const int8_t* panels = job.panels;
  const uint8_t* codes = job.codes;
  const int64_t panel_stride = job.quads * kQuadBytes;
  for (const int8_t* end = panels + panel_stride; panels < end;) {
    // Written out, because g++ 12 does not unroll a loop here.
    static_assert(kQuadsPerStep == 4);
    add_quad<0>(tile, codes, job.code_stride, panels, panel_stride, prefetch);
    add_quad<1>(tile, codes, job.code_stride, panels, panel_stride, prefetch + step);
    add_quad<2>(tile, codes, job.code_stride, panels, panel_stride, prefetch + 2 * step);
    add_quad<3>(tile, codes, job.code_stride, panels, panel_stride, prefetch + 3 * step);
    prefetch += kQuadsPerStep * step;
    codes += kQuadsPerStep * kQuad;
    panels += kQuadsPerStep * kQuadBytes;
  }
  ending.finish(job.row, tile);
}

// All rows times the panels from `column` on.
template <int Panels, typename Ending>
void multiply_int8_panels(const PanelProduct& product, int64_t column, const Ending& ending) {
  const int8_t* weights = product.panels + column * product.quads * kQuad;
  const int64_t tiles = (product.rows + kInt8TileRows - 1) / kInt8TileRows;
  Int8Tile job{product.codes,
               product.code_stride,
               weights,
               product.quads,
               weights + Panels * product.quads * kQuadBytes,
               smaller(kQuadBytes, (Panels * kQuadBytes + tiles - 1) / tiles),
               0};
  while (job.row < product.rows) {
    const int64_t rows = tile_height(product.rows - job.row, kInt8TileRows);
    with_count<kInt8TileRows>(rows,
                              [&]<int Rows>(Count<Rows>) { int8_tile<Rows, Panels>(job, ending); });
    job.row += rows;
    job.codes += rows * job.code_stride;
    job.prefetch += job.prefetch_step * job.quads;
  }
}

// From `column` on. Returns the first column that it leaves.
template <typename Ending>
[[gnu::flatten]] int64_t multiply_in_registers(const PanelProduct& product, int64_t column) {
  if constexpr (kBundleVectors > 1) {
    constexpr int64_t kWidth = int64_t{Ending::kPanels} * kLanes;
    const bool is_served = product.column_zero_points == nullptr && Ending::serves(product);
    for (; is_served && column + kWidth <= product.columns; column += kWidth) {
      multiply_int8_panels<Ending::kPanels>(product, column, Ending(product, column));
    }
  }
  return column;
}

inline void int8_product(const Int8Product& job) {
  const PanelProduct product(job);
  alignas(64) int32_t sums[kBlockRows * kInt8TileWidth];
  int64_t done = multiply_in_registers<FloatEnding>(product, 0);
  done = multiply_in_registers<CodeEnding<4>>(product, done);
  done = multiply_in_registers<CodeEnding<2>>(product, done);
  // A last part of a panel has to be kept, and goes faster beside a whole one.
  done = product.columns % kLanes == 0 ? multiply_in_registers<CodeEnding<1>>(product, done) : done;
  for (int64_t column = done; column < product.columns; column += kInt8TileWidth) {
    const int64_t end = smaller(column + kInt8TileWidth, product.columns);
    with_count<kInt8TilePanels>(vectors_for(end - column), [&]<int Panels>(Count<Panels>) {
      multiply_int8_panels<Panels>(product, column, KeptSums{sums, product.column_sums + column});
    });
    for_each_bundle(column, end, [&](auto at) {
      finish_int8(product, product.rows, sums + at.at - column, at, [](int32_t) { return 0; });
    });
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
    int8_tile<kInt8TileRows, kInt8TilePanels>({codes, kDepth, panels, kDepth / kQuad, panels, 0, 0},
                                              KeptSums{sums, sums});
    asm volatile("" : : "r"(sums), "r"(codes), "r"(panels) : "memory");
  }
  return rounds * 2 * kInt8TileRows * kInt8TileWidth * kDepth;
}

}  // namespace samebits::SAMEBITS_ISA
