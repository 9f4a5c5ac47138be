// What the passes and the quantizer ask about a node, where the answer also depends on the node's
// attributes or inputs. What depends on the operator alone is in its row; see operator.h.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/nodes/builder.h"

namespace samebits {

struct Clamp {
  ValueId input;
  Bounds bounds;
};

// For Relu, and for the Max or Min of a float32 tensor and a number.
std::optional<Clamp> clamp_of(const GraphBuilder& graph, const Node& node);

inline bool is_pool(const Node& node) { return operator_of(node).is_pool; }
inline bool is_quantized_operator(const Node& node) { return operator_of(node).is_quantized; }

// Whether each element of the output is one of the first input's, or 0. Such a node can run
// on codes, whatever their scale is.
bool only_moves_elements(const GraphBuilder& graph, const Node& node);

// The kernels' function that the node applies, which can also go into a product's epilogue.
std::optional<Unary> unary_function_of(const Node& node);
// The name of the operator that applies the function.
std::string_view name_of(Unary function);

// A Transpose node's order of axes, checked, with the default filled in.
Shape transpose_order(const Node& node, int rank);
// The axes [first, last) that a Shape node reports.
std::pair<int, int> shape_node_axes(const Node& node, int rank);

}  // namespace samebits
