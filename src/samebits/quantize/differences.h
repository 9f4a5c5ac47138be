// How far a quantized result is from the float one. The search for a mix of precisions decides by
// these sums, so they are float64 and added in one fixed order.
#pragma once
#include <vector>

#include "samebits/tensor/tensor.h"

namespace samebits {

struct Difference {
  void add(double expected, double actual) {
    signal += expected * expected;
    product += expected * actual;
    noise += (actual - expected) * (actual - expected);
  }
  void add(const Tensor& expected, const Tensor& actual);
  // 1 for equal values, even zeros; 0 if one side is zero or not finite.
  double cosine() const;

  double signal = 0;
  double product = 0;
  double noise = 0;
};

// For float32 tensors of one shape: a Difference for each index of `axis`.
std::vector<Difference> differences_along(const Tensor& expected, const Tensor& actual, int axis);

}  // namespace samebits
