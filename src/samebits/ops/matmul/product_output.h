// Where a matrix product or a convolution leaves its rows: as floats, as exact sums, or as codes.
#pragma once
#include "samebits/ops/requantize.h"

namespace samebits {

class ProductOutput {
 public:
  explicit ProductOutput(const Epilogue& floats) : floats_(floats) {}
  // Sums that pass int32's range wrap.
  ProductOutput(int32_t* sums, int64_t stride) : floats_{.output_stride = stride}, sums_(sums) {}
  ProductOutput(uint8_t* codes, int64_t stride, const Requantizer& requantizer)
      : floats_{.output_stride = stride}, codes_(codes), requantizer_(&requantizer) {}

  // The part that starts at this row and column.
  ProductOutput from(int64_t row, int64_t column) const;

  const Epilogue& floats() const { return floats_; }
  // Whether the kernels' int32 arithmetic is too narrow to finish the sums.
  bool is_wide() const { return requantizer_ != nullptr && requantizer_->is_wide(); }
  // `scales` are the weights', from this part's first column on.
  SumFinish for_kernel(const float* scales) const;
  // Finishes this part's first row from sums of any size, with the bytes that a kernel would give.
  void finish_row(const Kernels& kernels, std::span<const int64_t> sums, float row_scale,
                  const float* scales) const;

 private:
  Epilogue floats_;
  int32_t* sums_ = nullptr;
  uint8_t* codes_ = nullptr;
  const Requantizer* requantizer_ = nullptr;
  int64_t column_ = 0;
};

}  // namespace samebits
