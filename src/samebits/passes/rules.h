// Every rewrite rule. passes.cpp says which run when.
#pragma once
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/operator.h"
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
std::optional<ValueId> fuse_rms_norm(Rewriter& graph, const Node& node);
std::optional<ValueId> absorb_gain_and_bias(Rewriter& graph, const Node& node);

// gelu.cpp
std::optional<ValueId> fuse_gelu(Rewriter& graph, const Node& node);

// attention.cpp
std::optional<ValueId> fuse_attention(Rewriter& graph, const Node& node);

std::optional<ValueId> share_heads(Rewriter& graph, const Node& node);

// rotary.cpp
std::optional<ValueId> fuse_rotary(Rewriter& graph, const Node& node);

// weights.cpp
std::optional<ValueId> keep_weight_stored(Rewriter& graph, const Node& node);
std::optional<ValueId> make_embedding(Rewriter& graph, const Node& node);

// linear.cpp
std::optional<ValueId> fold_gain_into_matrix(Rewriter& graph, const Node& node);
std::optional<ValueId> absorb_smoothing(Rewriter& graph, const Node& node);
std::optional<ValueId> make_linear(Rewriter& graph, const Node& node);
std::optional<ValueId> extend_linear(Rewriter& graph, const Node& node);
// convolution.cpp
std::optional<ValueId> fold_into_weights(Rewriter& graph, const Node& node);
std::optional<ValueId> extend_convolution(Rewriter& graph, const Node& node);
std::optional<ValueId> fuse_silu(Rewriter& graph, const Node& node);
std::optional<ValueId> recognize_global_pool(Rewriter& graph, const Node& node);

// channels_last.cpp
std::optional<ValueId> move_channels_last(Rewriter& graph, const Node& node);
std::optional<ValueId> sink_channels_first(Rewriter& graph, const Node& node);

// dequantize.cpp
std::optional<ValueId> quantize_to_unsigned(Rewriter& graph, const Node& node);
std::optional<ValueId> quantize_before_moving(Rewriter& graph, const Node& node);
std::optional<ValueId> join_equal_codes(Rewriter& graph, const Node& node);
std::optional<ValueId> move_channel_scales_to_filters(Rewriter& graph, const Node& node);
std::optional<ValueId> move_codes(Rewriter& graph, const Node& node);

// integer_layers.cpp
inline constexpr const char* kIntegerLayer = "integer layer";
std::optional<ValueId> make_integer_layer(Rewriter& graph, const Node& node);
std::optional<ValueId> add_integer_bias(Rewriter& graph, const Node& node);
std::optional<ValueId> requantize_sums(Rewriter& graph, const Node& node);

// integer_operators.cpp
std::optional<ValueId> make_integer_operator(Rewriter& graph, const Node& node);

// linear.cpp. Not a rule, because it looks forwards: joins the Linear nodes that read the same
// input.
void merge_sibling_linears(Graph& graph);

}  // namespace samebits
