// Any training operator in the form to which both frameworks bring their calls. Product in
// python/samebits/training/product.py is the same record.
#pragma once
#include "samebits/train/pass.h"

namespace samebits {

// The other side's operand with this side's mask, as the frameworks keep them for backward. Floats
// have no scale.
struct SavedOperand {
  Tensor values = {};
  Tensor scale = {};
  Tensor zero_point = {};
  Tensor mask = {};
};

struct CanonicalProduct {
  // `sizes` has the numbers of rows in a dot's groups, or is absent if they are equal.
  ForwardPass forward(const Context& context, const Tensor& lhs, const Tensor& rhs,
                      const Tensor& sizes, const Tensor& act_range,
                      const ForwardMemory& memory = {}) const;
  // `key` has the int32 words that seed stochastic rounding.
  Tensor backward(const Context& context, Side side, const Tensor& gradient,
                  const SavedOperand& saved, const Tensor& sizes, const Tensor& key,
                  const Tensor& memory = {}) const;

  // A table's "product" is its rhs, [1, rows, depth], rounded. Its lhs is not read.
  bool is_table() const { return geometry.empty(); }
  bool is_conv() const { return lhs_shape.rank() > 2; }

  Rule rule;
  // A convolution's is the steps of ConvGeometry::of. A dot's is not empty.
  std::vector<int64_t> geometry;
  Shape lhs_shape;
  Shape rhs_shape;
  // Whether a dot's rhs, and its gradient, lie in memory as [G, K, N], which is JAX's habit.
  bool is_transposed = false;
};

}  // namespace samebits
