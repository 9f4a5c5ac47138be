// The matrix product that every pass of every training operator comes down to.
#pragma once
#include "samebits/train/operand.h"

namespace samebits {

// Part of an operand, seen as rows that run along the contracted axis. The operand must outlive it.
struct Factor {
  static Factor of(const QTensor& operand);
  // The operand's columns as rows. The operand's scales, one a row, must have been folded into the
  // other factor; its zero points then lie along the depth.
  static Factor transposed(const QTensor& operand);

  Factor with_rows(int64_t first, int64_t count) const;
  Factor with_depth(int64_t first, int64_t count) const;

  const QTensor* operand;
  int64_t rows;
  int64_t depth;
  bool is_transposed = false;
  // Where the factor starts in the operand's own matrix, and among a row's tiles.
  int64_t first_row = 0;
  int64_t first_column = 0;
  int64_t first_tile = 0;
};

// A product is either of integers or of floats. So an operand is dequantized, unless both it and
// the other operand, whose format is given, hold integers. A null format stands for float32.
QTensor alike_to(const Context& context, const QTensor& operand, const Format* other);

// output[i * output_stride + j] = the product of a's row i and b's row j. Only b may be transposed;
// otherwise b has a's tiles. Integer sums are exact within a tile, and the tiles are added by one
// chain of fused multiply-adds.
void multiply(const Context& context, const Factor& a, const Factor& b, float* output,
              int64_t output_stride);

// Calls body(group) for products that are independent: side by side if there are enough of them to
// keep the threads busy, and otherwise one after another, each on all threads.
void for_each_group(const Context& context, int64_t groups, FunctionRef<void(int64_t)> body);

}  // namespace samebits
