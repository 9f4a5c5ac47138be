// Every rewrite rule. passes.cpp says which run when.
#pragma once
#include "samebits/passes/rewriter.h"

namespace samebits {

// shapes.cpp
std::optional<ValueId> read_sizes_from_earliest(Rewriter& graph, const Node& node);
std::optional<ValueId> simplify_reshape(Rewriter& graph, const Node& node);
std::optional<ValueId> drop_no_op(Rewriter& graph, const Node& node);

// transposes.cpp
std::optional<ValueId> merge_transposes(Rewriter& graph, const Node& node);
std::optional<ValueId> unmerge_transposed_axes(Rewriter& graph, const Node& node);

// layer_norm.cpp
std::optional<ValueId> fuse_layer_norm(Rewriter& graph, const Node& node);
std::optional<ValueId> absorb_gain_and_bias(Rewriter& graph, const Node& node);

// gelu.cpp
std::optional<ValueId> fuse_gelu(Rewriter& graph, const Node& node);

// attention.cpp
std::optional<ValueId> fuse_attention(Rewriter& graph, const Node& node);

// linear.cpp
std::optional<ValueId> make_linear(Rewriter& graph, const Node& node);
std::optional<ValueId> extend_linear(Rewriter& graph, const Node& node);
// Not a rule, because it looks forwards: joins the Linear nodes that read the same input.
void merge_sibling_linears(Graph& graph);

}  // namespace samebits
