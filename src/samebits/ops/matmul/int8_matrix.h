// The exact integer product that linear layers and convolutions share: a block of rows of uint8
// codes times a packed int8 matrix, each less its zero points.
#pragma once
#include <array>

#include "samebits/ops/matmul/packing.h"
#include "samebits/ops/matmul/product_output.h"

namespace samebits {

// Quantized weights with a channel along their first axis, as int8 whatever they were.
struct Int8Weights {
  // `given` is int8 or uint8. The others have one element, or one for each channel; if they are
  // absent, the scale is 1 and the zero point 0.
  Int8Weights(const Tensor& given, int64_t channels, const Tensor& scale, const Tensor& zero_point);
  // Throws unless the weight has 8 bits or fewer, and one scale or one for each index of `axis`.
  static Int8Weights of(const QTensor& weight, int64_t axis = 0);

  Tensor codes;
  std::vector<float> scales;
  std::vector<int32_t> zero_points;
};

// The largest size that a sum of `depth` products of codes, less their zero points, can have.
int64_t largest_sum(int64_t depth, bool weights_have_zero_points);

class Int8Matrix {
 public:
  // `scales` and `zero_points` have an element for each column; the latter may be null. Nothing
  // that is passed is kept.
  Int8Matrix(const Context& context, const WeightView<int8_t>& weights, const float* scales,
             const int32_t* zero_points = nullptr);

  int64_t depth() const { return depth_; }
  int64_t columns() const { return std::ssize(scales_); }
  const std::vector<float>& scales() const { return scales_; }
  int64_t largest_sum() const { return samebits::largest_sum(depth_, !zero_points_.empty()); }

 private:
  friend class CodeBlock;

  int64_t depth_;
  // One for each kMaxInt8Depth of the depth.
  std::vector<Int8Panels> chunks_;
  std::vector<float> scales_;
  // Empty if they are all zero, else padded to whole panels.
  std::vector<int32_t> zero_points_;
};

// At most kBlockRows rows of codes, prepared once and then multiplied by any columns of any matrix.
// It lives in the memory that it is given, or else in the calling thread's scratch.
class CodeBlock {
 public:
  // How many bytes past a row's end may be overwritten, so that short pieces can be copied whole.
  static constexpr int64_t kSlack = 16;

  // The caller fills row() and parameters(), then calls seal().
  CodeBlock(const Kernels& kernels, int64_t rows, int64_t depth, std::byte* memory = nullptr);
  static int64_t bytes_for(int64_t rows, int64_t depth);

  uint8_t* row(int64_t index) { return own_codes_ + index * stride_; }
  int64_t depth() const { return depth_; }
  int64_t stride() const { return stride_; }
  RowQuantization& parameters(int64_t index) { return parameters_[index]; }
  // Fills every row from codes that stand `stride` apart; where it can, it reads them in place.
  void take_rows(const uint8_t* codes, int64_t stride);
  void seal();

  // `column` is a multiple of kPanelColumns, and `output` starts at this block and that column.
  void multiply(const Int8Matrix& matrix, int64_t column, int64_t columns,
                const ProductOutput& output);

 private:
  Int8Product product(const Int8Matrix& matrix, int64_t chunk, int64_t column, int64_t columns,
                      const SumFinish& finish) const;
  void multiply_wide(const Int8Matrix& matrix, int64_t column, int64_t columns,
                     const ProductOutput& output) const;
  int64_t centred_sum(int64_t row) const;

  const Kernels& kernels_;
  int64_t rows_;
  int64_t depth_;
  int64_t stride_;
  uint8_t* own_codes_;
  const uint8_t* codes_;
  bool one_zero_point_ = false;
  bool has_row_sums_ = false;
  std::array<RowQuantization, kBlockRows> parameters_;
  std::array<int32_t, kBlockRows> row_sums_;
};

// A task's share of a product: a block of rows, and one of `parts` shares of the columns.
struct ProductPart {
  // The first of this part's columns, and their number.
  std::pair<int64_t, int64_t> columns_of(int64_t columns) const;

  int64_t row;
  int64_t rows;
  int64_t part;
  int64_t parts;
};

// Covers a float or integer product with parts, on the pool's threads.
void for_each_product_part(ThreadPool& pool, int64_t rows, int64_t depth, int64_t columns,
                           FunctionRef<void(const ProductPart&)> body);

}  // namespace samebits
