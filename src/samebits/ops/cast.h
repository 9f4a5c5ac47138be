// Conversion between dtypes. Where C++ and ONNX leave it undefined, it is defined here: a float
// becomes an integer by truncating and saturating, and NaN becomes 0.
#pragma once
#include <limits>
#include <type_traits>

#include "samebits/base/thread_pool.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

template <typename To, typename From>
To convert(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (x >= static_cast<From>(Limits::max())) {
      return Limits::max();
    }
    if (!(x > static_cast<From>(Limits::min()))) {
      return x < 0 ? Limits::min() : To{0};
    }
  }
  return static_cast<To>(x);
}

void cast(ThreadPool& pool, const Tensor& input, Tensor& output);

// The input itself if it already has that dtype.
Tensor cast(ThreadPool& pool, const Tensor& input, DType dtype);

}  // namespace samebits
