#include "samebits/quantize/cache.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "samebits/nodes/tiled.h"

namespace samebits {

namespace {

bool is_past(const Port& port) { return port.name.starts_with("past_key_values"); }

bool appends_to(const Graph& graph, const Node& node, const Port& past) {
  const Value& value = graph.values[past.value];
  return node.op == "Concat" && node.inputs.size() == 2 && node.inputs[0] == past.value &&
         value.dtype == DType::kFloat32 && value.shape && value.shape->size() == 4 &&
         value.shape->back().is_constant();
}

// Attention in integers rounds its own keys and values. Returns the caches that this covers.
std::set<ValueId> narrow_integer_attention(Graph& graph) {
  std::map<ValueId, ValueId> past_in;
  std::set<ValueId> covered;
  for (Node& node : graph.nodes) {
    for (const Port& port : graph.inputs) {
      if (is_past(port) && appends_to(graph, node, port)) {
        past_in[node.outputs[0]] = port.value;
      }
    }
    if (node.op == "Transpose" && past_in.contains(node.input(0))) {
      past_in[node.outputs[0]] = past_in[node.input(0)];
    }
    if (node.attributes.contains("code_bits") && past_in.contains(node.input(1)) &&
        past_in.contains(node.input(2))) {
      node.attributes["code_bits"] = int64_t{8};
      covered.insert({past_in[node.input(1)], past_in[node.input(2)]});
    }
  }
  return covered;
}

}  // namespace

bool can_round_cache(const Graph& graph) {
  return std::ranges::any_of(graph.inputs, is_past) &&
         std::ranges::all_of(graph.inputs, [&](const Port& port) {
           return !is_past(port) || std::ranges::any_of(graph.nodes, [&](const Node& node) {
             return appends_to(graph, node, port);
           });
         });
}

void round_cache(Graph& graph) {
  const std::set<ValueId> covered = narrow_integer_attention(graph);
  GraphBuilder builder(graph);
  for (Node& node : std::exchange(graph.nodes, {})) {
    for (const Port& port : graph.inputs) {
      if (is_past(port) && !covered.contains(port.value) && appends_to(graph, node, port)) {
        const int64_t size = graph.values[port.value].shape->back().value();
        builder.set_node_name(port.name + "/int8");
        node.inputs[1] = emit_round_tiles(builder, node.inputs[1], size, RowScaling::kSymmetric);
      }
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace samebits
