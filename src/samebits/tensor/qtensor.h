// Integer codes with the parameters that give them values: x = (code - zero_point) * scale.
#pragma once
#include "samebits/tensor/grouping.h"
#include "samebits/tensor/qtype.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// Everything about a quantized tensor but its codes. It is valid once it exists.
class Quantization {
 public:
  // `scale` is float32. `zero_point` holds integers, or float32 for PyTorch's float zero points;
  // a single one serves every group. Both are copied.
  Quantization(const QType& type, const Grouping& grouping, const Tensor& scale,
               const Tensor& zero_point);

  const QType& type() const { return *type_; }
  const Grouping& grouping() const { return grouping_; }
  const Shape& shape() const { return grouping_.shape(); }
  const Tensor& scale() const { return scale_; }
  // int32 or float32, of the scale's shape.
  const Tensor& zero_point() const { return zero_point_; }
  bool has_float_zero_point() const { return zero_point_.dtype() == DType::kFloat32; }

 private:
  const QType* type_;
  Grouping grouping_;
  Tensor scale_;
  Tensor zero_point_;
};

class QTensor : public Quantization {
 public:
  // `storage` is uint8: the codes in row-major order, packed without gaps.
  QTensor(const Quantization& quantization, Tensor storage);

  const Tensor& storage() const { return storage_; }

 private:
  Tensor storage_;
};

}  // namespace samebits
