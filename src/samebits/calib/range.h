// The smallest and largest value of each group of a tensor.
#pragma once
#include <vector>

#include "samebits/formats/grouping.h"
#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// An empty group has low = +inf and high = -inf.
struct Ranges {
  explicit Ranges(int64_t groups);
  void widen(const Ranges& other);

  std::vector<float> low;
  std::vector<float> high;
};

// Throws a ValueError that names the first element of x that is not finite.
[[noreturn]] void refuse_non_finite(const Tensor& x, const char* name);

// x is float32. Throws ValueError, naming the element, if one is not finite.
Ranges measure_ranges(const Context& context, const Tensor& x, const Grouping& grouping);

}  // namespace samebits
