// Brings a standard operator of any supported opset into the graph's one form: that of opset 21,
// with operators that are mere spellings of others (Gemm, Clip, Attention) written out.
#pragma once
#include "samebits/nodes/builder.h"

namespace samebits {

// A node of the file, with its inputs already in the graph.
struct SourceNode : Node {
  int64_t opset = 0;
  // Up to the last one that is used.
  size_t output_count = 0;
};

bool is_supported_operator(std::string_view op);
std::vector<std::string> supported_operators();

// Returns the values of the node's outputs.
std::vector<ValueId> lift(GraphBuilder& graph, SourceNode node);

ValueId lift_attention(GraphBuilder& graph, const SourceNode& node);

}  // namespace samebits
