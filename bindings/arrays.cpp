// Converts between Python's arrays, as DLPack describes them, and Tensors.
#include "bindings.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

using Code = nb::dlpack::dtype_code;

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  Code code = name_of(dtype).starts_with("u") ? Code::UInt : Code::Int;
  if (is_floating(dtype)) {
    code = dtype == DType::kBFloat16 ? Code::Bfloat : Code::Float;
  } else if (dtype == DType::kBool) {
    code = Code::Bool;
  }
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_of(const InputArray& array) {
  for (int index = 0; index <= static_cast<int>(DType::kBool); ++index) {
    if (dlpack_dtype(static_cast<DType>(index)) == array.dtype()) {
      return static_cast<DType>(index);
    }
  }
  throw TypeError("the array's dtype is not a float, an integer or bool");
}

}  // namespace

Tensor tensor_from_array(const InputArray& array) {
  const DType dtype = dtype_of(array);
  const Shape shape(std::span(array.shape_ptr(), array.ndim()));
  const Shape strides(std::span(array.stride_ptr(), array.ndim()));
  const Shape dense = shape.strides();
  bool in_place = reinterpret_cast<uintptr_t>(array.data()) % size_of(dtype) == 0;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    in_place = in_place && (shape[axis] == 1 || strides[axis] == dense[axis]);
  }
  if (in_place && shape.count() > 0) {
    return {dtype, shape, array.data(), std::make_shared<InputArray>(array)};
  }
  Tensor copy(dtype, shape);
  ThreadPool alone(1);
  copy_strided(alone, static_cast<const std::byte*>(array.data()), strides, copy);
  return copy;
}

nb::object array_from_tensor(const Tensor& tensor) {
  // NumPy has no bfloat16, and float32 holds every one.
  ThreadPool alone(1);
  auto held = std::make_unique<Tensor>(
      tensor.dtype() == DType::kBFloat16 ? cast(alone, tensor, DType::kFloat32) : tensor);
  const nb::capsule owner(held.get(),
                          [](void* pointer) noexcept { delete static_cast<Tensor*>(pointer); });
  Tensor& result = *held.release();
  const std::vector<size_t> shape(result.shape().begin(), result.shape().end());
  return nb::ndarray<nb::numpy>(result.data(), shape.size(), shape.data(), owner, nullptr,
                                dlpack_dtype(result.dtype()))
      .cast();
}

}  // namespace samebits
