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
// The first opset in which the operator is read.
int64_t oldest_opset_of(std::string_view op);

// Returns the values of the node's outputs.
std::vector<ValueId> lift(GraphBuilder& graph, SourceNode node);

// What lifts share.
ValueId cast_to(GraphBuilder& graph, ValueId value, DType dtype);
ValueId integer_scalar(GraphBuilder& graph, int64_t value);
ValueId add_if_given(GraphBuilder& graph, ValueId x, ValueId term);
// A list of one size.
ValueId size_of_axis(GraphBuilder& graph, ValueId x, int64_t axis);
ValueId join_lists(GraphBuilder& graph, std::vector<ValueId> lists);
// Gives x the sizes in the lists, where 0 means 0.
ValueId reshape_to(GraphBuilder& graph, ValueId x, std::vector<ValueId> lists);
// Drops the attributes that the operator does not read; later opsets have some that 21 lacks.
Node with_known_attributes(Node node);

// Rewrites in place what an older opset says differently, mostly attributes that became inputs.
void upgrade_old_form(GraphBuilder& graph, SourceNode& node);

std::vector<ValueId> lift_attention(GraphBuilder& graph, const SourceNode& node);
ValueId lift_einsum(GraphBuilder& graph, const SourceNode& node);
std::vector<ValueId> lift_layer_norm(GraphBuilder& graph, const SourceNode& node);
std::vector<ValueId> lift_recurrent(GraphBuilder& graph, const SourceNode& node);
ValueId lift_rms_norm(GraphBuilder& graph, const SourceNode& node);

}  // namespace samebits
