#include "samebits/tensor/qtensor.h"

#include <cmath>

#include "samebits/base/float_mode.h"

namespace samebits {

namespace {

std::string element_name(const char* name, const Tensor& tensor, int64_t index) {
  if (tensor.rank() == 2) {
    return concat(name, Shape{index / tensor.shape()[1], index % tensor.shape()[1]});
  }
  return tensor.rank() == 0 ? name : concat(name, Shape{index});
}

// Axes of size 1 are forgiven, so that a reduction with keepdims can be passed as it is.
Shape without_ones(const Shape& shape) {
  Shape result;
  for (const int64_t size : shape) {
    if (size != 1) {
      result.push_back(size);
    }
  }
  return result;
}

Tensor shaped_for(const Grouping& grouping, const char* name, const Tensor& parameter) {
  const Shape wanted = grouping.parameter_shape();
  if (without_ones(parameter.shape()) == without_ones(wanted)) {
    return parameter.reshaped(wanted);
  }
  const auto& [axis, tile_size] = grouping.granularity();
  throw ValueError(name, " has shape ", parameter.shape(), ", but a tensor of shape ",
                   grouping.shape(), axis ? concat(" with axis ", *axis) : " with no axis",
                   tile_size ? concat(" and tile_size ", *tile_size) : "", " needs ",
                   wanted.rank() == 0 ? "a single one" : concat("shape ", wanted));
}

Tensor checked_scale(const Grouping& grouping, const Tensor& given) {
  if (given.dtype() != DType::kFloat32) {
    throw TypeError("scale is ", given.dtype(), "; it must be float32");
  }
  Tensor scale = shaped_for(grouping, "scale", given).clone();
  for (int64_t i = 0; i < scale.count(); ++i) {
    const float value = scale.data<float>()[i];
    if (!(value > 0) || !std::isfinite(value) || !std::isfinite(1 / value)) {
      throw ValueError(element_name("scale", scale, i), " is ", value,
                       " in float32; it must be positive and finite, and so must its inverse");
    }
  }
  return scale;
}

Tensor checked_zero_point(const QType& type, const Grouping& grouping, const Tensor& given) {
  const bool shared = given.rank() == 0;
  const Tensor source = shared ? given : shaped_for(grouping, "zero_point", given);
  const bool is_float = given.dtype() == DType::kFloat32;
  if (!is_float && !is_integer(given.dtype())) {
    throw TypeError("zero_point is ", given.dtype(), "; it must hold integers or float32");
  }
  Tensor result(is_float ? DType::kFloat32 : DType::kInt32, grouping.parameter_shape());
  for (int64_t i = 0; i < result.count(); ++i) {
    const int64_t at = shared ? 0 : i;
    if (is_float) {
      const float value = source.data<float>()[at];
      if (!std::isfinite(value)) {
        throw ValueError(element_name("zero_point", source, at), " is ", value,
                         "; it must be finite");
      }
      result.data<float>()[i] = value;
      continue;
    }
    const int64_t value = source.integer_at(at);
    if (value < type.lowest || value > type.highest) {
      throw ValueError(element_name("zero_point", source, at), " is ", value, ", outside ",
                       type.name, "'s range of ", type.lowest, " to ", type.highest);
    }
    result.data<int32_t>()[i] = static_cast<int32_t>(value);
  }
  return result;
}

}  // namespace

Quantization::Quantization(const QType& type, const Grouping& grouping, const Tensor& scale,
                           const Tensor& zero_point)
    : type_(&type), grouping_(grouping) {
  const StandardFloatMode mode;
  scale_ = checked_scale(grouping, scale);
  zero_point_ = checked_zero_point(type, grouping, zero_point);
}

QTensor::QTensor(const Quantization& quantization, Tensor storage)
    : Quantization(quantization), storage_(std::move(storage)) {
  const int64_t needed = type().bytes_for(shape().count());
  if (storage_.dtype() != DType::kUInt8 || storage_.shape() != Shape{needed}) {
    throw ValueError("the codes of a ", type().name, " tensor of shape ", shape(), " take ", needed,
                     " bytes; got ", storage_.dtype(), " of shape ", storage_.shape());
  }
  if (reinterpret_cast<uintptr_t>(storage_.data()) % size_of(type().unpacked) != 0) {
    storage_ = storage_.clone();
  }
}

}  // namespace samebits
