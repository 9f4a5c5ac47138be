#include "samebits/passes/passes.h"

#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/weights.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

constexpr std::array kSimplifications{
    read_sizes_from_earliest, simplify_reshape,      drop_no_op,           merge_transposes,
    unmerge_transposed_axes,  fuse_layer_norm,       absorb_gain_and_bias, fuse_gelu,
    fold_into_weights,        fold_gain_into_matrix, recognize_global_pool};

std::vector<NearMiss> rewrite(const Context& context, Graph& graph,
                              std::initializer_list<RewriteRule> fusions) {
  std::vector<RewriteRule> rules(kSimplifications.begin(), kSimplifications.end());
  rules.insert(rules.end(), fusions);
  try {
    return Rewriter::apply(context, graph, rules);
  } catch (const ValueError& error) {
    throw ModelError(error.fields(), concat("the model is not valid: ", error.what()));
  }
}

// A weight whose reader was not fused after all, or that is an output, is needed in float32.
void widen_unpacked_weights(const Context& context, Graph& graph) {
  std::vector<int> uses = graph.count_uses();
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) {
      if (input != kNoValue && operator_of(node).prepare != nullptr) {
        --uses[input];
      }
    }
  }
  for (size_t id = 0; id < uses.size(); ++id) {
    if (uses[id] > 0 && graph.values[id].weight) {
      graph.values[id].constant = elements_of(context, graph.values[id]);
    }
  }
}

}  // namespace

std::vector<NearMiss> simplify(const Context& context, Graph& graph) {
  std::vector<NearMiss> near_misses = rewrite(context, graph, {});
  settle_captures(graph);
  change_bodies(graph, [&](Graph& body) { simplify(context, body); });
  return near_misses;
}

std::vector<NearMiss> optimize(const Context& context, Graph& graph) {
  simplify(context, graph);
  if (has_node(graph, [](const Node& node) {
        return operator_of(node).is_convolution || is_pool(node);
      })) {
    rewrite(context, graph,
            {move_channel_scales_to_filters, move_channels_last, sink_channels_first});
  }
  std::vector<NearMiss> near_misses;
  if (has_node(graph, is_quantized_operator)) {
    near_misses =
        rewrite(context, graph,
                {quantize_to_unsigned, quantize_before_moving, join_equal_codes, move_codes,
                 make_integer_layer, add_integer_bias, requantize_sums, make_integer_operator});
    std::erase_if(near_misses, [](const NearMiss& miss) { return miss.pattern != kIntegerLayer; });
  }
  for (NearMiss& miss : rewrite(context, graph,
                                {keep_weight_stored, make_embedding, fuse_attention, share_heads,
                                 fuse_rotary, fuse_rms_norm, fuse_silu, make_linear,
                                 absorb_smoothing, extend_linear, extend_convolution})) {
    near_misses.push_back(std::move(miss));
  }
  widen_unpacked_weights(context, graph);
  merge_sibling_linears(graph);
  return near_misses;
}

}  // namespace samebits
