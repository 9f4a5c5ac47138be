// Brings a standard operator of any supported opset into the graph's one form: that of opset 21,
// with operators that are mere spellings of others (Gemm, Clip, Attention) written out. Writing an
// operator out is called lifting it; lift_formula.h has the means.
#pragma once
#include "samebits/nodes/builder.h"

namespace samebits {

// A node of the file, with its inputs already in the graph.
struct SourceNode : Node {
  int64_t opset = 0;
  // The number of its outputs, up to the last one that is used.
  size_t output_count = 0;
};

bool is_supported_operator(std::string_view op);
std::vector<std::string> supported_operators();
// The first opset in which the operator is read.
int64_t oldest_opset_of(std::string_view op);
// Throws if the node's opset is older than that.
void check_opset(const SourceNode& node);

// Adds the node, or the nodes that stand for it, and returns the values of its outputs.
std::vector<ValueId> lift(GraphBuilder& graph, SourceNode node);

// The value itself if it already has that dtype.
ValueId cast_to(GraphBuilder& graph, ValueId value, DType dtype);

}  // namespace samebits
