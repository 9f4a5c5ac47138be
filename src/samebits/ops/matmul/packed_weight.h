// A weight matrix, laid out by the backend that will multiply by it or look up its rows.
//
// It stays as small as its format. A product that has no kernel for that format widens a few
// columns at a time, in the calling thread's scratch memory.
#pragma once
#include <optional>

#include "samebits/formats/qtensor.h"
#include "samebits/ops/matmul/code_block.h"
#include "samebits/ops/matmul/product_output.h"

namespace samebits {

// How a layer's input becomes 8-bit codes: each tile of each row gets a scale of its own.
struct InputTiles {
  int64_t tile_size = 0;  // 0 for the whole row
  RowScaling scaling = RowScaling::kSymmetric;

  bool operator==(const InputTiles&) const = default;
};

// What the group product reads.
inline constexpr InputTiles kGroupTiles{kGroupDepth, RowScaling::kSymmetric};

// Rows of int8 codes with a scale for each kGroupDepth. GroupProduct describes the members.
struct GroupBlock {
  int8_t* codes;
  GroupParameters* parameters;
  int64_t rows;
  float start;
};

// The largest size that a sum of `depth` products of codes, less their zero points, can have.
int64_t largest_sum(int64_t depth, bool weights_have_zero_points);

// Throws unless a weight has a format, zero points and an axis that PackedWeight takes.
void check_packable(const Quantization& weight, int64_t output_axis);

class PackedWeight {
 public:
  // `matrix` has a plain format, or one of at most 8 bits. It has one scale, one for
  // each output or, if `output_axis` is 0, one for each tile of each output. Nothing of it is kept.
  // Without `input` the activations are floats, and a product gives the bytes of dequantizing the
  // matrix first. With it, each of the input's tiles must lie within one of the matrix's.
  PackedWeight(const Context& context, const QTensor& matrix, int output_axis,
               std::optional<InputTiles> input);
  // The same from a view of unpacked codes. Column i has the parameters of `quantization`'s channel
  // first_channel + i, modulo the number of channels.
  PackedWeight(const Context& context, const WeightView<void>& codes,
               const Quantization& quantization, int64_t first_channel,
               std::optional<InputTiles> input);
  PackedWeight(const Context& context, const WeightView<float>& values);

  const Kernels& kernels() const { return *kernels_; }
  int64_t depth() const { return depth_; }
  int64_t columns() const { return columns_; }
  // The memory that the packed weight holds.
  int64_t bytes() const { return bytes_; }
  const std::optional<InputTiles>& input() const { return input_; }
  // The length of the input's tiles, of which the last may be short, and their number.
  int64_t tile_size() const { return tile_size_; }
  int64_t tiles() const { return tiles_; }
  // Whether multiply() takes a GroupBlock, which is then faster than CodeBlocks.
  bool takes_groups() const { return takes_groups_; }
  // Whether an input that was quantized for this weight serves the other too.
  bool shares_input_with(const PackedWeight& other) const;

  // Each column's scale, for integer weights beside an input of one tile.
  std::span<const float> scales() const;
  // The largest size that the integer sum over one of the input's tiles can have.
  int64_t largest_sum() const;

  // Writes one output's depth() weights, with the bytes that dequantize() gives.
  void read_row(int64_t output, float* to) const;

  // Each multiplies at most kBlockRows rows by the columns from `column` on, where `output` starts.
  // `column` is a multiple of kPanelColumns.
  void multiply(StridedRows input, int64_t rows, int64_t column, int64_t columns,
                const Epilogue& output) const;
  void multiply(const GroupBlock& block, int64_t column, int64_t columns,
                const Epilogue& output) const;
  // `block` holds the input's tile number `tile`.
  void multiply(CodeBlock& block, int64_t tile, int64_t column, int64_t columns,
                const ProductOutput& output) const;

 private:
  class Parameters;

  PackedWeight(const Kernels& kernels, int64_t depth, int64_t columns,
               std::optional<InputTiles> input);

  // Packs the columns in ranges. `pack_range(first, count)` calls pack() for each.
  void build(ThreadPool& pool, const Parameters& parameters,
             FunctionRef<void(int64_t, int64_t)> pack_range);
  void pack_blocks(ThreadPool& pool, const QTensor& matrix);
  void plan_parts(const Parameters& parameters);
  void allocate_parts(const Parameters& parameters);
  // `source` is the codes from `column` on, and `format` is theirs.
  void pack(int64_t column, WeightView<void> source, const Format& format);

  // A kInt8 matrix that has these columns of a tile from k on, and the first column's place in it.
  std::pair<PackedMatrix, int64_t> int8_columns(int64_t tile, int64_t k, int64_t column,
                                                int64_t columns) const;
  void multiply_in_int64(CodeBlock& block, int64_t tile, int64_t column, int64_t columns,
                         const ProductOutput& output) const;

  const Kernels* kernels_;
  int64_t depth_;
  int64_t columns_;
  std::optional<InputTiles> input_;
  int64_t tile_size_;
  int64_t tiles_;
  bool takes_groups_ = false;
  // They follow each other along the depth. kInt8 has one for each kMaxInt8Depth of each of the
  // input's tiles, and the other kinds have one in all.
  std::vector<PackedMatrix> parts_;
  std::shared_ptr<std::byte> memory_;
  int64_t bytes_ = 0;
};

}  // namespace samebits
