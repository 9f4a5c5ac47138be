// What the forward and backward passes of the training operators share.
//
// Gradients pass straight through rounding. docs/numerics.md has the arithmetic.
#pragma once
#include "samebits/train/product.h"

namespace samebits {

// For a caller that has the memory for a forward pass' results. Any of it may be absent.
struct ForwardMemory {
  Tensor output = {};
  Tensor lhs_codes = {};
  Tensor rhs_codes = {};
};

struct ForwardPass {
  Tensor output;
  Operand lhs;
  Operand rhs;
};

// All that one operand's gradient is made from.
struct BackwardPass {
  Rule rule;
  Side side;
  // That operand's shape, and its mask if it has one.
  Shape shape;
  Tensor mask;
  Tensor output_gradient;
  // The other operand: its codes with one scale a row, or else its floats, in any shape. The scales
  // of tiles do not fit the axis that is now contracted, so a tiled operand comes as floats too.
  QTensor other;
  // For stochastic rounding.
  std::optional<NoiseKey> noise = {};
  // Where the gradient goes, if the caller has the memory.
  Tensor result = {};
};

// The two factors of a backward product, alike in type. The axis that they contract consists of
// parts, which are multiplied separately: the groups of a ragged dot, or else just one.
class GradientFactors {
 public:
  // `other` is the shape of the other operand as a matrix. Throws if the saved one does not fit it.
  GradientFactors(const Context& context, const BackwardPass& pass, const Shape& other,
                  std::vector<int64_t> part_widths);

  // If not null: the scale of each of the other operand's rows, which must be multiplied into the
  // gradient. That is what lets the operand's codes be used along another axis.
  const float* folded_scales() const { return folded_.data<float>(); }
  // Whether the other operand was saved in float, and must be given to requantize().
  bool needs_requantizing() const { return requantized_rule_.format != nullptr; }

  // The other operand holds `matrices` matrices of floats. Each is transposed and then quantized.
  void requantize(int64_t matrices);
  // `gradient` is a matrix with the contracted axis last, and has the scales folded in.
  template <typename Matrix>
  void set_gradient(const Matrix& gradient) {
    gradient_ = quantize_parts(context_, gradient, gradient_rule_, part_widths_, pass_.noise);
    make_alike();
  }
  // The same from the output's gradient as [rows, columns], which is transposed. `scales`, unless
  // null, has one to fold into each of those rows.
  void set_transposed_gradient(int64_t rows, int64_t columns, const float* scales);

  // An operand for each part, if this factor was quantized here; otherwise one for all the parts.
  const std::vector<Operand>& gradient() const { return gradient_; }
  const std::vector<Operand>& other() const { return other_; }

 private:
  void make_alike();

  const Context& context_;
  const BackwardPass& pass_;
  std::vector<int64_t> part_widths_;
  OperandRule gradient_rule_;
  OperandRule requantized_rule_;
  std::vector<Operand> gradient_;
  std::vector<Operand> other_;
  Tensor folded_;
};

// `given` with this shape, or else a new float32 tensor.
Tensor floats_in(const Tensor& given, const Shape& shape);

// Each of `matrices` float matrices [rows][columns], as [matrices * columns, rows].
Tensor transposed_matrices(const Context& context, const float* input, int64_t matrices,
                           int64_t rows, int64_t columns, const Tensor& memory = {});

// Throws unless x is float32 of this shape.
void check_floats(const Tensor& x, const Shape& shape, const char* name);

}  // namespace samebits
