// The matrix product that every pass of every training operator comes down to.
#pragma once
#include "samebits/train/operand.h"

namespace samebits {

// Part of an operand, seen as rows that run along the contracted axis. It owns nothing.
struct Factor {
  static Factor of(const Operand& operand);
  // The operand's columns as rows. Its scales, one a row, must have been folded into the other
  // factor; its zero points then lie along the depth.
  static Factor transposed(const Operand& operand);

  Factor with_rows(int64_t first, int64_t count) const;
  Factor with_depth(int64_t first, int64_t count, int64_t first_tile = 0) const;

  const Operand* operand;
  int64_t rows;
  int64_t depth;
  bool is_transposed = false;
  // Where it starts in the operand's own matrix, and among its tiles.
  int64_t first_row = 0;
  int64_t first_column = 0;
  int64_t first_tile = 0;
};

// A product is either of integers or of floats, so a pair that is anything else is dequantized.
void make_alike(const Context& context, Operand& a, std::span<const Tile> a_tiles, Operand& b,
                std::span<const Tile> b_tiles);

// output[i * output_stride + j] = the product of a's row i and b's row j. Only b may be transposed.
// Integer sums are exact within a tile, and the tiles are added by one chain of fused
// multiply-adds.
void multiply(const Context& context, const Factor& a, const Factor& b, int64_t tile_size,
              float* output, int64_t output_stride);

// Calls body(group) for products that are independent: side by side if there are enough of them to
// keep the threads busy, else one after another, each on all threads.
void for_each_group(const Context& context, int64_t groups, FunctionRef<void(int64_t)> body);

}  // namespace samebits
