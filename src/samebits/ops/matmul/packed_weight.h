// A weight matrix, laid out by the backend that will multiply by it or look up its rows.
#pragma once
#include <optional>

#include "samebits/formats/qtensor.h"
#include "samebits/ops/matmul/int4_matrix.h"
#include "samebits/ops/matmul/int8_matrix.h"

namespace samebits {

// How a layer's input becomes 8-bit codes: each tile of each row gets a scale of its own.
struct InputTiles {
  int64_t tile_size = 0;  // 0 for the whole row
  RowScaling scaling = RowScaling::kSymmetric;

  bool operator==(const InputTiles&) const = default;
};

class PackedWeight {
 public:
  // `matrix` has a plain format, or an integer one of at most 8 bits. It has one scale, one for
  // each output or, if `output_axis` is 0, one for each tile of each output. Nothing of it is kept.
  // Without `input` the activations are floats, and a product gives the bytes of dequantizing the
  // matrix first. With it, each of the input's tiles must lie within one of the matrix's.
  PackedWeight(const Context& context, const QTensor& matrix, int output_axis,
               std::optional<InputTiles> input);

  const Kernels& kernels() const { return *kernels_; }
  int64_t depth() const { return depth_; }
  int64_t columns() const { return columns_; }
  const std::optional<InputTiles>& input() const { return input_; }
  // The length of the input's tiles, of which the last may be short, and their number.
  int64_t tile_size() const { return tile_size_; }
  int64_t tiles() const { return std::ssize(int8_); }
  // Whether multiply() takes a GroupBlock, which is then faster than CodeBlocks.
  bool takes_groups() const { return int4_.has_value(); }
  // Whether an input that was quantized for this weight serves the other too.
  bool shares_input_with(const PackedWeight& other) const;

  // These two are for integer weights beside an input of one tile.
  std::span<const float> scales() const { return int8_.front().scales(); }
  int64_t largest_sum() const { return int8_.front().largest_sum(); }

  // Writes one output's depth() weights, with the bytes that dequantize() gives.
  void read_row(int64_t output, float* to) const;

  // Each multiplies at most kBlockRows rows by the columns from `column` on, where `output` starts.
  void multiply(StridedRows input, int64_t rows, int64_t column, int64_t columns,
                const Epilogue& output) const;
  void multiply(const GroupBlock& block, int64_t column, int64_t columns,
                const Epilogue& output) const;
  void multiply(CodeBlock& block, int64_t tile, int64_t column, int64_t columns,
                const ProductOutput& output) const;

 private:
  const Kernels* kernels_;
  int64_t depth_;
  int64_t columns_;
  std::optional<InputTiles> input_;
  int64_t tile_size_;
  Tensor float_panels_;
  std::vector<Int8Matrix> int8_;
  std::optional<Int4Matrix> int4_;
  Tensor codes_;
  Tensor scales_;
  Tensor zero_points_;
  int64_t block_;
};

}  // namespace samebits
