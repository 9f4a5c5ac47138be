#include "samebits/tensor/tensor.h"

#include <cstring>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"

namespace samebits {

int64_t bytes_of(DType dtype, const Shape& shape) {
  return checked_mul(shape.count(), size_of(dtype));
}

Tensor::Tensor(DType dtype, const Shape& shape)
    : dtype_(dtype), shape_(shape), count_(shape.count()) {
  std::shared_ptr<std::byte> block = allocate(bytes_of(dtype, shape));
  data_ = block.get();
  owner_ = std::move(block);
}

Tensor::Tensor(DType dtype, const Shape& shape, const void* data, std::shared_ptr<const void> owner)
    : dtype_(dtype),
      shape_(shape),
      count_(shape.count()),
      data_(const_cast<void*>(data)),
      owner_(std::move(owner)) {}

Tensor Tensor::zeros(DType dtype, const Shape& shape) {
  Tensor tensor(dtype, shape);
  std::memset(tensor.data(), 0, tensor.bytes());
  return tensor;
}

Tensor Tensor::copy_of(DType dtype, const Shape& shape, const void* data) {
  Tensor tensor(dtype, shape);
  std::copy_n(static_cast<const std::byte*>(data), tensor.bytes(), tensor.data());
  return tensor;
}

Tensor Tensor::of(float scalar) { return copy_of(DType::kFloat32, {}, &scalar); }

Tensor Tensor::of(const std::vector<float>& list) {
  return copy_of(DType::kFloat32, {std::ssize(list)}, list.data());
}

Tensor Tensor::of(const std::vector<int64_t>& list) {
  return copy_of(DType::kInt64, {std::ssize(list)}, list.data());
}

Tensor Tensor::reshaped(const Shape& shape) const {
  if (shape.count() != count_) {
    throw ValueError("cannot reshape ", shape_, " to ", shape, ": the numbers of elements differ");
  }
  return {dtype_, shape, data_, owner_};
}

int64_t Tensor::integer_at(int64_t index) const {
  int64_t value = 0;
  with_type(dtype_, [&]<typename T>(T) {
    if constexpr (std::is_same_v<T, uint64_t>) {
      value = static_cast<int64_t>(std::min<uint64_t>(data<T>()[index], INT64_MAX));
    } else if constexpr (std::is_integral_v<T>) {
      value = int64_t{data<T>()[index]};
    } else {
      throw TypeError("expected integers, got ", dtype_);
    }
  });
  return value;
}

bool Tensor::same_bytes(const Tensor& other) const {
  return dtype_ == other.dtype_ && shape_ == other.shape_ && count_ == other.count_ &&
         (count_ <= 0 || std::memcmp(data_, other.data_, bytes()) == 0);
}

}  // namespace samebits
