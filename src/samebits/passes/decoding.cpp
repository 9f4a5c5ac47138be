#include "samebits/passes/decoding.h"

#include <algorithm>

#include "samebits/base/checked.h"
#include "samebits/nodes/attention.h"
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
    return graph.producer(x) == nullptr && !graph[x].is_fixed() && graph[x].name.ends_with(past);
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

// What RoundTiles rounds, if it makes `x` with one symmetric scale for each head of a token.
ValueId unrounded(Rewriter& graph, ValueId x, int64_t size) {
  const Node* rounding = graph.producer(x, "RoundTiles");
  const bool fits = rounding != nullptr && scaling_of(*rounding) == RowScaling::kSymmetric &&
                    graph[rounding->input(1)].constant.integer_at(0) >= size;
  return fits ? rounding->input(0) : kNoValue;
}

RewriteRule attend_to_pages(PagedGraph& paged, const Windows& windows) {
  const Pattern attention = op("Attention", {any("query").rank(4), appended("key", "new key"),
                                             appended("value", "new value"), present("mask")});
  return attention.rewrite([&](Rewriter& graph, Match& m) {
    const Dims& keys = *graph[m["key"]].shape;
    const Dims& values = *graph[m["value"]].shape;
    const Dim heads = (*graph[m["query"]].shape)[2];
    if (!windows.contains(m["mask"]) || !heads.is_constant() || keys[1] != values[1] ||
        keys[1] == 0 || heads.value() % keys[1].value() != 0) {
      return kNoValue;
    }
    const ValueId key = unrounded(graph, m["new key"], keys[3].value());
    const ValueId value = unrounded(graph, m["new value"], values[3].value());
    Attributes attributes = m.root().attributes;
    const int64_t code_bits = attributes.integer("code_bits", 0);
    const bool rounds_tiles = code_bits == 0 && key != kNoValue && value != kNoValue;
    const CacheLayer layer{
        keys[1].value(),  keys[3].value(),       values[3].value(), rounds_tiles || code_bits == 8,
        paged.page_bytes, windows.at(m["mask"]), code_bits != 0};
    attributes["group"] = heads.value() / layer.heads;
    set_cache_layer(attributes, layer);
    paged.page_bytes = checked_add(paged.page_bytes, layer.bytes());
    return graph.emit("PagedAttention",
                      {m["query"], swap_tokens_and_heads(graph, rounds_tiles ? key : m["new key"]),
                       swap_tokens_and_heads(graph, rounds_tiles ? value : m["new value"])},
                      attributes);
  });
}

}  // namespace

PagedGraph page_caches(const Context& context, const Graph& graph, const Windows& windows) {
  PagedGraph paged{graph};
  std::erase_if(paged.graph.outputs, [](const Port& port) { return port.name != "logits"; });
  Rewriter::apply(context, paged.graph, std::array{attend_to_pages(paged, windows)});
  const std::vector<int> uses = paged.graph.count_uses();
  std::erase_if(paged.graph.inputs, [&](const Port& port) {
    return uses[port.value] == 0 && port.name != "input_ids";
  });
  return paged;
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
  } else {
    Node shortened = *head;
    shortened.inputs[0] = selected(shortened.inputs[0]);
    logits = builder.emit(shortened, 1).front();
  }
  graph.remove_unused();
  compute_wanted_tokens(graph, rows);
}

}  // namespace samebits
