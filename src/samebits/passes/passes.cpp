#include "samebits/passes/passes.h"

#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/weights.h"
#include "samebits/passes/rules.h"

namespace samebits {

#define RULE(stage, function) RewriteRule function();
#include "samebits/passes/rules.inc"
#undef RULE

namespace {

enum class Stage : uint8_t { kSimplify, kIntegerAttention, kChannelsLast, kIntegers, kFuse };

std::vector<RewriteRule> rules_for(Stage wanted) {
  constexpr std::pair<Stage, RewriteRule (*)()> kRows[] = {
#define RULE(stage, function) {Stage::stage, function},
#include "samebits/passes/rules.inc"
#undef RULE
  };
  std::vector<RewriteRule> rules;
  for (const auto& [stage, make_rule] : kRows) {
    if (stage == wanted || stage == Stage::kSimplify) {
      rules.push_back(make_rule());
    }
  }
  return rules;
}

template <Stage kStage>
std::vector<NearMiss> rewrite(const Context& context, Graph& graph) {
  static const std::vector<RewriteRule> rules = rules_for(kStage);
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
  std::vector<NearMiss> near_misses = rewrite<Stage::kSimplify>(context, graph);
  settle_captures(graph);
  change_bodies(graph, [&](Graph& body) { simplify(context, body); });
  return near_misses;
}

void make_attention_integer(const Context& context, Graph& graph) {
  rewrite<Stage::kIntegerAttention>(context, graph);
}

std::vector<NearMiss> optimize(const Context& context, Graph& graph) {
  simplify(context, graph);
  if (has_node(graph, [](const Node& node) {
        return operator_of(node).is_convolution || is_pool(node);
      })) {
    rewrite<Stage::kChannelsLast>(context, graph);
  }
  std::vector<NearMiss> near_misses;
  if (has_node(graph, is_quantized_operator)) {
    near_misses = rewrite<Stage::kIntegers>(context, graph);
    std::erase_if(near_misses, [](const NearMiss& miss) { return miss.pattern != kIntegerLayer; });
  }
  for (NearMiss& miss : rewrite<Stage::kFuse>(context, graph)) {
    near_misses.push_back(std::move(miss));
  }
  // Filters in packed codes have only now become weights, which a fused convolution can take.
  if (has_node(graph,
               [](const Node& node) { return node.op == "Conv" || node.op == "ConvTranspose"; })) {
    rewrite<Stage::kChannelsLast>(context, graph);
    rewrite<Stage::kFuse>(context, graph);
  }
  widen_unpacked_weights(context, graph);
  fuse_experts(graph, near_misses);
  compute_wanted_tokens(graph, kNoValue);
  merge_sibling_linears(graph);
  return near_misses;
}

}  // namespace samebits
