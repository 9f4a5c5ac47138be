// Kinds of nodes that the passes and the quantizer treat alike.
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

}  // namespace samebits
