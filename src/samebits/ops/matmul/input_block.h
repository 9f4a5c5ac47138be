// At most kBlockRows rows of a linear layer's input, in the form that its weight's kernel reads.
#pragma once
#include "samebits/ops/matmul/packed_weight.h"
#include "samebits/ops/matmul/product_parts.h"

namespace samebits {

// Float rows. A layer that quantizes them reads (x - shift) * gain; either vector may be null.
struct LinearRows {
  const float* x;
  int64_t rows;
  const float* shift = nullptr;
  const float* gain = nullptr;
};

// Rows that are quantized already.
struct QuantizedRows {
  // Throws unless x has integer codes of at most 8 bits, in the tiles that `weight` was packed for.
  QuantizedRows(const QTensor& x, const PackedWeight& weight);
  RowQuantization parameters(int64_t row, int64_t tile) const;

  const QTensor& x;
  int64_t rows;
  // As uint8. Signed codes, and their zero points, have kCodeOffset added.
  Tensor codes;
};

// The block lives in the calling thread's scratch memory, so a thread has one at a time.
class InputBlock {
 public:
  InputBlock(const PackedWeight& weight, const LinearRows& input, const ProductPart& part);
  InputBlock(const PackedWeight& weight, const QuantizedRows& input, const ProductPart& part);

  // `weight` shares its input with the constructor's. `output` starts at this block and `column`.
  void multiply(const PackedWeight& weight, int64_t column, int64_t columns,
                const ProductOutput& output) const;

 private:
  void make_groups(const PackedWeight& weight);
  void make_tiles(const PackedWeight& weight);
  void multiply_tiles(const PackedWeight& weight, int64_t column, int64_t columns,
                      const ProductOutput& output) const;

  int64_t rows_;
  // The tiles' products are added to +0, as in training, instead of -0.
  bool starts_from_plus_zero_ = false;
  // One of these three holds the rows.
  StridedRows floats_{};
  GroupBlock groups_{};
  std::span<CodeBlock> tiles_;
};

}  // namespace samebits
