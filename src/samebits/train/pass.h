// What the forward and backward passes of the training operators share.
//
// lhs is the activation and rhs the weight. Gradients pass straight through rounding, and
// docs/numerics.md has the arithmetic.
#pragma once
#include "samebits/train/product.h"

namespace samebits {

enum class Side : uint8_t { kLhs, kRhs };

struct ForwardPass {
  Tensor output;
  Operand lhs;
  Operand rhs;
};

// All that one operand's gradient is made from.
struct BackwardPass {
  Side side;
  // That operand's shape, and its mask if it has one.
  Shape shape;
  Tensor mask;
  Tensor output_gradient;
  // The other operand: its codes with one scale a row, or else its floats. Floats with a format
  // were tiled, and are quantized anew if the gradient is.
  Operand other;
  Recipe gradient;
  // For stochastic rounding.
  std::optional<NoiseKey> noise = {};
};

// The two factors of a backward product, alike in type.
class GradientFactors {
 public:
  // `other` is a matrix of the saved operand, with its parameters. Throws if they do not fit it.
  GradientFactors(const Context& context, const BackwardPass& pass, const Shape& other);

  // If not null: the scale of each of the other operand's rows, which must be multiplied into the
  // gradient. That is what lets its codes be used along another axis.
  const float* folded_scales() const { return folded_.data<float>(); }
  // Whether the other operand must be given to requantize().
  bool needs_requantizing() const { return requantized_format_ != nullptr; }

  // `columns` holds the other operand's floats with the new contracted axis last.
  void requantize(const Tensor& columns, std::span<const Tile> tiles);
  // `gradient` is a matrix with the contracted axis last, and has the scales folded in.
  void set_gradient(const Tensor& gradient, std::span<const Tile> tiles);
  void set_gradient(const RowSource& gradient, std::span<const Tile> tiles);
  // The same from the output's gradient as [rows, columns], which is transposed. `scales`, unless
  // null, has one to fold into each of those rows.
  void set_transposed_gradient(int64_t rows, int64_t columns, const float* scales,
                               std::span<const Tile> tiles);

  const Operand& gradient() const { return gradient_; }
  const Operand& other() const { return other_; }

 private:
  const Context& context_;
  const BackwardPass& pass_;
  Operand gradient_;
  Operand other_;
  std::vector<Tile> other_tiles_;
  Tensor folded_;
  const CodeFormat* requantized_format_ = nullptr;
};

// Throws unless x is float32 of this shape.
void check_floats(const Tensor& x, const Shape& shape, const char* name);

// Each of `matrices` float matrices [rows][columns], as [matrices * columns, rows].
Tensor transposed_matrices(const Context& context, const float* input, int64_t matrices,
                           int64_t rows, int64_t columns);

}  // namespace samebits
