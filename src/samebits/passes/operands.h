// Recognises the quantized operands and results of a node, for the rules that make integer
// operators.
#pragma once
#include "samebits/ops/requantize.h"
#include "samebits/passes/rewriter.h"

namespace samebits {

// uint8 codes with one constant, positive scale.
struct Codes {
  ValueId value;
  CodeGrid grid;
};

// The codes that x is dequantized from, made unsigned if they are not.
std::optional<Codes> codes_of(Rewriter& graph, ValueId x);

// A QuantizeLinear to uint8, with the clamps before it taken into its grid.
struct QuantizedResult {
  // Null if there is no such node, or if others need its floats too.
  const Node* producer;
  ValueId floats;
  CodeGrid grid;
};
std::optional<QuantizedResult> quantized_result(Rewriter& graph, const Node& node);

// Whether the node is a QuantizeLinear or a DequantizeLinear with one scale for all elements.
bool has_one_scale(const Rewriter& graph, const Node& node);
// The same, or with one for each index of this axis.
bool has_scale_along(const Rewriter& graph, const Node& node, int axis);

// If the node dequantizes just what a QuantizeSamples gave, that one; else null.
const Node* quantize_samples_of(Rewriter& graph, const Node& node);

// Whether x is left out, a constant, or dequantized from constants.
bool is_fixed(Rewriter& graph, ValueId x);

// int8 as uint8 or the reverse, undoing an earlier flip where there is one.
ValueId flipped(Rewriter& graph, ValueId codes);
ValueId as_unsigned(Rewriter& graph, ValueId codes);

// A MatMulInteger or a ConvInteger as the fused node `op`, if its weights are constant and its
// input has one zero point.
std::optional<Node> with_integer_operands(Rewriter& graph, const Node& node, const char* op);

}  // namespace samebits
