// Quantized weights as a file has them: a row for each output, and a scale for each block of a row.
#pragma once
#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

struct TiledWeights {
  int64_t rows() const { return scale.shape()[0]; }
  bool is_nibbles() const { return codes.count() < rows() * depth; }
  float scale_at(int64_t row, int64_t k) const {
    return scale.data<float>()[row * scale.shape()[1] + k / block];
  }
  // These two move an unsigned type's values down into the signed one's range.
  int32_t zero_point_at(int64_t row, int64_t k) const;
  void read_row(int64_t row, int8_t* to) const;

  void dequantize_row(const Kernels& kernels, int64_t row, float* to) const;

  // int8 or uint8: a code an element, or two of 4 bits, in which case the depth is even.
  const Tensor& codes;
  int64_t depth;
  int64_t block;
  const Tensor& scale;
  // Of the codes' dtype and the scale's shape, never packed. It may be absent.
  const Tensor& zero_point;
};

}  // namespace samebits
