// The int8 matrix product by Arm's usmmla, which multiplies eight codes of two rows by eight
// weights of two columns. A panel therefore holds eight weights of each column side by side, not
// four.
#pragma once
#include "samebits/kernels/matmul/int8_finish.h"

namespace samebits::SAMEBITS_ISA {

// For packing.h.
inline constexpr uint8_t kStoredFlip = 0;
inline constexpr int64_t kStoredDepth = 2 * kQuad;
inline int64_t int8_notes_bytes(const PackedMatrix& /*matrix*/) { return 0; }
inline void finish_packing(const PackedMatrix& /*matrix*/) {}
inline int64_t int8_scratch_bytes(const PackedMatrix& /*matrix*/, int64_t /*rows*/) { return 0; }

inline void note_int8_panel(const PackedMatrix& matrix, int64_t panel) {
  auto* quads = panel_of<int32_t>(matrix, panel);
  for (int64_t left = quads_of(matrix); left > 0; left -= 2) {
    const I32 first = load(quads);
    const I32 second = load(quads + kLanes);
    const auto write = [&](int32x4_t a, int32x4_t b) {
      const int32x4x2_t both{{a, b}};
      vst2q_s32(quads, both);
      quads += 2 * kQuad;
    };
    write(first.q0, second.q0);
    write(first.q1, second.q1);
    write(first.q2, second.q2);
    write(first.q3, second.q3);
  }
}

// Three pairs of rows fill 24 of the 32 registers.
inline constexpr int kRowPairs = 3;
inline constexpr int kColumnPairs = kLanes / 2;

// Written out like neondot's instruction, so that the sums stay in their registers.
inline void add_matrix_product(int32x4_t& sums, uint8x16_t codes, int8x16_t weights) {
  asm("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(weights));
}

// sums[2 x Pairs][16] = codes x panel. If `rows` is odd, the last stands in for the one after it.
template <int Pairs>
[[gnu::noinline, gnu::flatten]] void i8mm_tile(const uint8_t* codes, int64_t stride, int64_t rows,
                                               const int8_t* panel, int64_t quads, int32_t* sums) {
  constexpr int64_t kBytesAhead = 2048;
  const int64_t last = (rows - 1) * stride;
  int32x4_t tile[Pairs * kColumnPairs];
  unrolled<Pairs * kColumnPairs>([&]<int I>(Count<I>) { tile[I] = vdupq_n_s32(0); });
  for (const uint8_t* end = codes + quads * kQuad; codes < end; codes += kStoredDepth) {
    __builtin_prefetch(panel + kBytesAhead);
    __builtin_prefetch(panel + kBytesAhead + kQuadBytes);
    uint8x16_t pairs[Pairs];
    unrolled<Pairs>([&]<int I>(Count<I>) {
      const uint8_t* first = codes + stride * 2 * I;
      pairs[I] =
          vcombine_u8(vld1_u8(first), vld1_u8(I + 1 < Pairs ? first + stride : codes + last));
    });
    unrolled<kColumnPairs>([&]<int Column>(Count<Column>) {
      const int8x16_t weights = vld1q_s8(panel);
      panel += sizeof(weights);
      unrolled<Pairs>([&]<int I>(Count<I>) {
        add_matrix_product(tile[I * kColumnPairs + Column], pairs[I], weights);
      });
    });
  }
  unrolled<Pairs * kColumnPairs>([&]<int I>(Count<I>) {
    int32_t* to = sums + I / kColumnPairs * kPanelColumns * 2 + int64_t{I % kColumnPairs} * 2;
    vst1_s32(to, vget_low_s32(tile[I]));
    vst1_s32(to + kPanelColumns, vget_high_s32(tile[I]));
  });
}

inline void multiply_panel(const uint8_t* codes, int64_t stride, int64_t rows, const int8_t* panel,
                           int64_t quads, int32_t* sums) {
  constexpr int64_t kRows = int64_t{2} * kRowPairs;
  for (int64_t row = 0; row < rows; row += kRows) {
    const int64_t own = smaller(kRows, rows - row);
    with_count<kRowPairs>((own + 1) / 2, [&]<int Pairs>(Count<Pairs>) {
      i8mm_tile<Pairs>(codes + row * stride, stride, own, panel, quads, sums + row * kPanelColumns);
    });
  }
}

inline void int8_product(const Int8Product& job) {
  static_assert(kBlockRows % 2 == 0 && kInt8TileWidth == kPanelColumns);
  const PanelProduct product(job);
  alignas(64) int32_t sums[kBlockRows * kPanelColumns];
  for (int64_t column = 0; column < product.columns; column += kPanelColumns) {
    multiply_panel(product.codes, product.code_stride, product.rows,
                   product.panels + column * product.quads * kQuad, product.quads, sums);
    for_each_bundle(column, smaller(column + kPanelColumns, product.columns), [&](auto at) {
      finish_int8(product, product.rows, sums, at, [](int32_t) { return 0; });
    });
  }
}

// One tile, on operands that stay in the first-level cache.
inline int64_t int8_peak(int64_t rounds) {
  constexpr int64_t kRows = int64_t{2} * kRowPairs;
  constexpr int64_t kDepth = 1024;
  alignas(64) uint8_t codes[kRows * kDepth] = {};
  alignas(64) int8_t panel[kDepth * kPanelColumns] = {};
  alignas(64) int32_t sums[kRows * kPanelColumns];
  for (int64_t round = 0; round < rounds; ++round) {
    multiply_panel(codes, kDepth, kRows, panel, kDepth / kQuad, sums);
    asm volatile("" : : "r"(sums), "r"(codes), "r"(panel) : "memory");
  }
  return rounds * 2 * kRows * kPanelColumns * kDepth;
}

}  // namespace samebits::SAMEBITS_ISA
