// Recognises the quantized operands and results of a node, for the rules that make integer
// operators.
#pragma once
#include "samebits/ops/requantize.h"
#include "samebits/passes/rules.h"

namespace samebits {

// uint8 codes with one constant, positive scale.
struct Codes {
  ValueId value;
  CodeGrid grid;
};

// Whether x is dequantized from int8 or uint8 codes with such a scale, and the pattern for that.
bool is_dequantized(Rewriter& graph, ValueId x);
inline Pattern dequantized(const char* name = "") { return any(name).where(is_dequantized); }
// The codes of such an x, made unsigned if they are not.
Codes codes_of(Rewriter& graph, ValueId x);

// A QuantizeLinear of `floats` to uint8, with such a scale. Clamps may stand between the two.
Pattern quantized(const Pattern& floats);
// The grid of a match of quantized(), with the clamps taken into it.
CodeGrid output_grid(Rewriter& graph, const Match& m);

bool has_one_element(const Rewriter& graph, ValueId x);
// Whether the node is a QuantizeLinear or a DequantizeLinear with one scale for all elements.
bool has_one_scale(const Rewriter& graph, const Node& node);
// Whether such a node has one scale for all elements, or one for each index of this axis.
bool has_scale_along(const Rewriter& graph, const Node& node, int axis);

// Whether x is left out, a constant, a weight, or dequantized from constants.
bool is_fixed(Rewriter& graph, ValueId x);

// int8 as uint8 or the reverse, undoing an earlier flip where there is one.
ValueId flipped(Rewriter& graph, ValueId codes);
ValueId as_unsigned(Rewriter& graph, ValueId codes);

// A MatMulInteger or a ConvInteger whose weights are constant and whose input has one zero point.
Pattern integer_product(const char* name, const Pattern& weight);
// Such a product as a fused node of the operator `fused`.
Node with_integer_operands(Rewriter& graph, const Node& node, const char* fused);

}  // namespace samebits
