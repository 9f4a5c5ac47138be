#include "samebits/ops/matmul/product_output.h"

#include <algorithm>
#include <cmath>

namespace samebits {

ProductOutput ProductOutput::from(int64_t row, int64_t column) const {
  ProductOutput part = *this;
  const auto advance = [](auto*& pointer, int64_t distance) {
    pointer += pointer != nullptr ? distance : 0;
  };
  const int64_t corner = row * floats_.output_stride + column;
  advance(part.floats_.bias, column);
  advance(part.floats_.residual, corner);
  advance(part.floats_.earlier_tiles, corner);
  advance(part.floats_.output, corner);
  advance(part.sums_, corner);
  advance(part.codes_, corner);
  part.column_ += column;
  return part;
}

SumFinish ProductOutput::for_kernel(const float* scales) const {
  SumFinish finish{floats_, scales, sums_, codes_, nullptr, nullptr, {}};
  if (requantizer_ != nullptr) {
    requantizer_->fill(finish, column_);
  }
  return finish;
}

void ProductOutput::finish_row(const Kernels& kernels, std::span<const int64_t> sums,
                               float row_scale, const float* scales) const {
  if (requantizer_ != nullptr) {
    requantizer_->apply(kernels, sums, column_, codes_);
    return;
  }
  if (sums_ != nullptr) {
    std::transform(sums.begin(), sums.end(), sums_,
                   [](int64_t sum) { return static_cast<int32_t>(sum); });
    return;
  }
  const int64_t count = std::ssize(sums);
  float* y = floats_.output;
  for (int64_t i = 0; i < count; ++i) {
    const float earlier = floats_.earlier_tiles != nullptr ? floats_.earlier_tiles[i] : -0.0F;
    y[i] = std::fma(static_cast<float>(sums[i]), row_scale * scales[i], earlier);
  }
  if (floats_.bias != nullptr) {
    kernels.binary(Binary::kAdd, y, 1, floats_.bias, 1, count, y);
  }
  kernels.unary(floats_.activation, y, count, y);
  if (floats_.residual != nullptr) {
    kernels.binary(Binary::kAdd, y, 1, floats_.residual, 1, count, y);
  }
  kernels.binary(Binary::kMax, &floats_.bounds.low, 0, y, 1, count, y);
  kernels.binary(Binary::kMin, &floats_.bounds.high, 0, y, 1, count, y);
}

}  // namespace samebits
