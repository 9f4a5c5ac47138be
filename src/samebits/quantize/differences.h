// How far a quantized result is from the float one. The search for a mix of precisions decides by
// these sums, so they are float64 and added in one fixed order.
#pragma once
#include <vector>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

struct Difference {
  void add(double expected, double actual) {
    total += expected;
    signal += expected * expected;
    product += expected * actual;
    noise += (actual - expected) * (actual - expected);
  }
  void add(const Tensor& expected, const Tensor& actual);
  // 1 for equal values, even zeros; 0 if one side is zero or not finite.
  double cosine() const;

  double total = 0;
  double signal = 0;
  double product = 0;
  double noise = 0;
};

// For float32 tensors of one shape: a Difference for each index of `axis`.
std::vector<Difference> differences_along(const Tensor& expected, const Tensor& actual, int axis);

// For float32 logits of one shape: the KL divergence, in nats, of the softmax of each row of
// `actual` from that of `expected`. A row that is infinitely far, or holds NaN, gives 100.
std::vector<double> kl_divergences(const Context& context, const Tensor& expected,
                                   const Tensor& actual);

}  // namespace samebits
