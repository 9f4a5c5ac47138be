// A contiguous, row-major array. Copies share their elements.
#pragma once
#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "samebits/tensor/dtype.h"
#include "samebits/tensor/shape.h"

namespace samebits {

class Tensor {
 public:
  // No tensor at all, as for an optional argument that was left out.
  Tensor() = default;
  // Allocates the elements, and leaves them uninitialised.
  Tensor(DType dtype, const Shape& shape);
  // Borrows elements, which must be aligned for their type. `owner`, if any, keeps them alive.
  Tensor(DType dtype, const Shape& shape, const void* data, std::shared_ptr<const void> owner = {});

  static Tensor zeros(DType dtype, const Shape& shape);
  // `data` need not be aligned.
  static Tensor copy_of(DType dtype, const Shape& shape, const void* data);
  static Tensor of(float scalar);
  static Tensor of(const std::vector<float>& list);
  static Tensor of(const std::vector<int64_t>& list);
  template <typename T>
  static Tensor filled(DType dtype, const Shape& shape, T value) {
    Tensor tensor(dtype, shape);
    std::fill_n(tensor.data<T>(), tensor.count(), value);
    return tensor;
  }

  explicit operator bool() const { return count_ >= 0; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return shape_.rank(); }
  int64_t count() const { return count_; }
  int64_t bytes() const { return count_ * size_of(dtype_); }

  // Null if there is no tensor.
  template <typename T = std::byte>
  const T* data() const {
    return static_cast<const T*>(data_);
  }
  template <typename T = std::byte>
  T* data() {
    return static_cast<T*>(data_);
  }

  const std::shared_ptr<const void>& owner() const { return owner_; }

  Tensor clone() const { return copy_of(dtype_, shape_, data_); }
  // Shares the elements. Throws ValueError if their number would change.
  Tensor reshaped(const Shape& shape) const;
  // An element of an integer or bool tensor.
  int64_t integer_at(int64_t index) const;
  bool same_bytes(const Tensor& other) const;

 private:
  DType dtype_ = DType::kFloat32;
  Shape shape_;
  int64_t count_ = -1;
  void* data_ = nullptr;
  std::shared_ptr<const void> owner_;
};

int64_t bytes_of(DType dtype, const Shape& shape);

}  // namespace samebits
