#include "samebits/tensor/shape.h"

#include <algorithm>

#include "samebits/base/error.h"
#include "samebits/base/limits.h"

namespace samebits {

Shape::Shape(std::span<const int64_t> sizes) {
  for (const int64_t size : sizes) {
    push_back(size);
  }
}

Shape Shape::filled(int rank, int64_t value) {
  Shape shape;
  for (int axis = 0; axis < rank; ++axis) {
    shape.push_back(value);
  }
  return shape;
}

void Shape::push_back(int64_t size) {
  if (rank_ == kMaxRank) {
    throw ValueError("a tensor has more than ", kMaxRank, " axes, which is the most allowed");
  }
  sizes_[rank_++] = size;
}

int64_t Shape::count() const {
  // The other axes of an empty tensor are checked too, because strides multiply them.
  int64_t product = 1;
  bool empty = false;
  for (const int64_t size : *this) {
    if (size < 0) {
      throw ValueError("the shape ", *this, " has a negative size");
    }
    empty = empty || size == 0;
    if (__builtin_mul_overflow(product, std::max<int64_t>(size, 1), &product) ||
        product > kMostElements) {
      throw ValueError("the shape ", *this, " is too large; a tensor has at most ", kMostElements,
                       " elements");
    }
  }
  return empty ? 0 : product;
}

Shape Shape::strides() const {
  Shape result = *this;
  int64_t stride = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    result[axis] = stride;
    stride *= sizes_[axis];
  }
  return result;
}

bool Shape::operator==(const Shape& other) const {
  return std::equal(begin(), end(), other.begin(), other.end());
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << '[' << join(shape) << ']';
}

int normalize_axis(int64_t axis, int64_t rank) {
  if (rank == 0) {
    throw ValueError("axis ", axis, " is out of range: a scalar has no axes");
  }
  if (axis < -rank || axis >= rank) {
    throw ValueError("axis ", axis, " is out of range for ", rank, " axes; it must be from ", -rank,
                     " to ", rank - 1);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

}  // namespace samebits
