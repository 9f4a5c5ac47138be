// 4-bit weights, packed for the product of kernels/matmul/int4_product.h.
#pragma once
#include "samebits/ops/matmul/tiled_weights.h"

namespace samebits {

struct GroupBlock {
  int8_t* codes;
  GroupParameters* parameters;
  int64_t rows;
};

class Int4Matrix {
 public:
  // The depth and the block are multiples of kInt4Group.
  Int4Matrix(const Context& context, const TiledWeights& weights);

  // `column` is a multiple of kPanelColumns, and `output` starts at this block and that column.
  void multiply(const GroupBlock& block, int64_t column, int64_t columns,
                const Epilogue& output) const;

 private:
  void pack_column(const TiledWeights& weights, int64_t column);

  const Kernels* kernels_;
  int64_t groups_;
  // Each is [panel][group][...]. Scales are float16 if that loses nothing; zero points may be
  // absent.
  Tensor nibbles_;
  Tensor scales_;
  Tensor zero_points_;
};

}  // namespace samebits
