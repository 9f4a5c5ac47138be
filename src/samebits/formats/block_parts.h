// Takes a matrix of the blocks of blocks.h apart, and puts one together.
#pragma once
#include "samebits/formats/blocks.h"
#include "samebits/formats/qtensor.h"

namespace samebits {

// Each tensor has a row for each of the matrix's. Those that the format lacks are absent.
struct BlockParts {
  // Makes room for the parts of a matrix of this shape.
  BlockParts(const Format& format, const Shape& shape);
  explicit BlockParts(const QTensor& matrix);

  QTensor joined() const;
  // Of a group, which is counted through all rows.
  float scale_of(int64_t group) const;
  float minimum_of(int64_t group) const;
  Tensor values() const;

  const Format& format;
  Tensor codes;                // uint8
  Tensor scales;               // float16, for each block
  Tensor minimums;             // the same
  Tensor multipliers;          // int8, for each group
  Tensor minimum_multipliers;  // the same
};

// `storage` is shared. Throws ValueError unless the rows are whole blocks.
QTensor matrix_of_blocks(const Format& format, const Shape& shape, const Tensor& storage);

// Throws ValueError if a scale or a minimum is not finite.
void check_block_scales(const QTensor& matrix);

}  // namespace samebits
