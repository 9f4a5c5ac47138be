#include "samebits/passes/decoding.h"

#include <algorithm>
#include <set>

#include "samebits/nodes/linear.h"
#include "samebits/nodes/operator.h"
#include "samebits/passes/rewriter.h"

namespace samebits {

namespace {

const Ints kSwapTokensAndHeads{0, 2, 1, 3};

ValueId add_input(Graph& graph, const char* name, const Dim& length) {
  const ValueId value = graph.add_value({DType::kInt64, Dims{length}, {}, {}}, name);
  graph.inputs.push_back({name, value, {}});
  return value;
}

// The Concat of the past and the new tokens that an operand of attention is.
const Node* appending(Rewriter& graph, ValueId operand, std::string_view suffix) {
  const Node* swap = graph.producer(operand, "Transpose");
  const Ints* order = swap != nullptr ? swap->attributes.find_as<Ints>("perm") : nullptr;
  const Node* joined = order != nullptr && *order == kSwapTokensAndHeads
                           ? graph.producer(swap->input(0), "Concat")
                           : nullptr;
  const bool fits = joined != nullptr && joined->inputs.size() == 2 &&
                    normalize_axis(joined->attributes.integer("axis"), 4) == 2 &&
                    graph.producer(joined->input(0)) == nullptr &&
                    graph[joined->input(0)].name.ends_with(suffix);
  return fits ? joined : nullptr;
}

std::optional<ValueId> attend_to_cache(Rewriter& graph, const Node& node) {
  const Node* keys = node.op == "Attention" ? appending(graph, node.input(1), "key") : nullptr;
  const Node* values = keys != nullptr ? appending(graph, node.input(2), "value") : nullptr;
  if (values == nullptr || node.input(3) == kNoValue) {
    return std::nullopt;
  }
  const auto fresh = [&](const Node* joined) {
    return graph.emit("Transpose", {joined->input(1)}, {{"perm", kSwapTokensAndHeads}});
  };
  return graph.emit("CachedAttention",
                    {node.input(0), fresh(keys), fresh(values), node.input(3), keys->input(0),
                     values->input(0), graph.inputs().back().value},
                    node.attributes);
}

// A cache's private layout must reach only one CachedAttention, and what merely asks for sizes.
bool keeps_caches_private(const Graph& graph, std::string_view prefix) {
  std::set<ValueId> unclaimed;
  for (const Port& port : graph.inputs) {
    if (port.name.starts_with(prefix)) {
      unclaimed.insert(port.value);
    }
  }
  std::set<ValueId> tainted = unclaimed;
  constexpr size_t kKeys = 4;
  for (const Node& node : graph.nodes) {
    const bool is_cached = node.op == "CachedAttention";
    if (is_cached &&
        unclaimed.erase(node.input(kKeys)) + unclaimed.erase(node.input(kKeys + 1)) != 2) {
      return false;
    }
    const auto end = is_cached ? node.inputs.begin() + kKeys : node.inputs.end();
    if (node.op != "Shape" && std::any_of(node.inputs.begin(), end,
                                          [&](ValueId input) { return tainted.contains(input); })) {
      tainted.insert(node.outputs.begin(), node.outputs.end());
    }
  }
  return unclaimed.empty() && !tainted.contains(graph.outputs.front().value);
}

}  // namespace

bool cache_in_place(const Context& context, Graph& graph, std::string_view prefix) {
  Graph rewritten = graph;
  std::erase_if(rewritten.outputs, [](const Port& port) { return port.name != "logits"; });
  add_input(rewritten, kCacheCursor, 2);
  const std::array<RewriteRule, 1> rules{attend_to_cache};
  Rewriter::apply(context, rewritten, rules);
  if (!keeps_caches_private(rewritten, prefix)) {
    return false;
  }
  graph = std::move(rewritten);
  return true;
}

void select_logits(Graph& graph) {
  const ValueId rows = add_input(graph, kLogitRows, Dim::named(kLogitRows));
  ValueId& logits = std::find_if(graph.outputs.begin(), graph.outputs.end(), [](const Port& port) {
                      return port.name == "logits";
                    })->value;
  GraphBuilder builder(graph);
  const auto selected = [&](ValueId x) {
    return builder.emit("Gather", {x, rows}, {{"axis", int64_t{1}}});
  };
  const auto head = std::find_if(graph.nodes.begin(), graph.nodes.end(), [&](const Node& node) {
    return node.outputs == std::vector{logits};
  });
  if (head == graph.nodes.end() || head->op != "Linear" ||
      layers_of(*head).front().residual != kNoValue) {
    logits = selected(logits);
    return;
  }
  Node shortened = *head;
  shortened.inputs[0] = selected(shortened.inputs[0]);
  logits = builder.emit(shortened, 1).front();
}

}  // namespace samebits
