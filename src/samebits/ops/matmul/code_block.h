// Rows of uint8 codes, as the int8 product reads them.
#pragma once
#include <array>
#include <cstddef>

#include "samebits/kernels/kernels.h"

namespace samebits {

// At most kBlockRows rows of codes, prepared once and then multiplied by any columns of any matrix.
// It lives in the memory that it is given, or else in the calling thread's scratch.
class CodeBlock {
 public:
  // How many bytes past a row's end may be overwritten, so that short pieces can be copied whole.
  static constexpr int64_t kSlack = 16;

  // The caller fills row() and parameters(), then calls seal().
  CodeBlock(int64_t rows, int64_t depth, std::byte* memory = nullptr);
  static int64_t bytes_for(int64_t rows, int64_t depth);

  uint8_t* row(int64_t index) { return own_codes_ + index * stride_; }
  int64_t rows() const { return rows_; }
  int64_t depth() const { return depth_; }
  int64_t stride() const { return stride_; }
  RowQuantization& parameters(int64_t index) { return parameters_[index]; }
  // Fills every row from codes that stand `stride` apart; where it can, it reads them in place.
  void take_rows(const uint8_t* codes, int64_t stride);
  void seal();
  // The same, and gives all rows these parameters.
  void seal(RowQuantization shared);

  // The sum of a row's codes, each less the row's zero point.
  int64_t centred_sum(int64_t row) const;
  // Whether no row has a zero point of its own.
  bool is_symmetric() const { return one_zero_point_ && parameters_[0].zero_point == kCodeOffset; }
  // Multiplies the codes from k on by the columns of a kInt8 matrix from `column` on. A trellis
  // will do too, if the rows are symmetric and the result is floats.
  void multiply(const Kernels& kernels, int64_t k, const PackedMatrix& weights, int64_t column,
                int64_t columns, const SumFinish& finish);

 private:
  void pad_rows();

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

}  // namespace samebits
