#include "samebits/passes/decoding.h"

#include <algorithm>
#include <set>

#include "samebits/nodes/linear.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

ValueId add_input(Graph& graph, const char* name, const Dim& length) {
  const ValueId value = graph.add_value({DType::kInt64, Dims{length}, {}, {}}, name);
  graph.inputs.push_back({name, value, {}});
  return value;
}

// An operand of attention that joins the new tokens to a model's input whose name ends in `past`.
Pattern appended(const char* past, const char* fresh) {
  const Pattern cache = any(past).where([=](Rewriter& graph, ValueId x) {
    return graph.producer(x) == nullptr && graph[x].name.ends_with(past);
  });
  const Pattern joined =
      op("Concat", {cache, fresh, absent()}).where([](Rewriter&, const Node& node) {
        return normalize_axis(node.attributes.integer("axis"), 4) == 2;
      });
  return op("Transpose", {joined}).where([](Rewriter&, const Node& node) {
    const Ints* order = node.attributes.find_as<Ints>("perm");
    return order != nullptr && *order == tokens_and_heads_swapped();
  });
}

RewriteRule attend_to_cache() {
  const Pattern attention = op("Attention", {"query", appended("key", "new key"),
                                             appended("value", "new value"), present("mask")});
  return attention.rewrite([](Rewriter& graph, Match& m) {
    return graph.emit("CachedAttention",
                      {m["query"], swap_tokens_and_heads(graph, m["new key"]),
                       swap_tokens_and_heads(graph, m["new value"]), m["mask"], m["key"],
                       m["value"], graph.inputs().back().value},
                      m.root().attributes);
  });
}

// A cache holds its elements in a packed layout. So exactly one CachedAttention must read each
// cache, and any other node on the way to the logits may ask only for the cache's shape.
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
  static const std::array rules{attend_to_cache()};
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
