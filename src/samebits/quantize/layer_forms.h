// Brings a float graph's weights to the two forms that the quantizer knows: the right-hand matrix
// of a MatMul, and the table of rows that a Gather reads.
//
// A weight with more axes is a stack of matrices, such as one for each head or expert. Each becomes
// a layer of its own, so formats, cures, static ranges and kernels need not know of stacks.
#pragma once
#include "samebits/graph/graph.h"
#include "samebits/ops/context.h"

namespace samebits {

// A float weight with this many elements is worth a line in the report.
inline constexpr int64_t kLargeWeight = 16384;

// The graph must be simplified, and is so again afterwards. Its bodies are left as they are.
void expose_layers(const Context& context, Graph& graph);

// Why expose_layers() made no layer of this input of the node, which is a constant or a weight.
std::string why_no_layer(const Graph& graph, const Node& node, ValueId weight);

}  // namespace samebits
