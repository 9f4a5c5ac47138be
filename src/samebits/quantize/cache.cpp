#include "samebits/quantize/cache.h"

#include <algorithm>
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
  GraphBuilder builder(graph);
  for (Node& node : std::exchange(graph.nodes, {})) {
    for (const Port& port : graph.inputs) {
      if (is_past(port) && appends_to(graph, node, port)) {
        const int64_t size = graph.values[port.value].shape->back().value();
        builder.set_node_name(port.name + "/int8");
        node.inputs[1] = emit_round_tiles(builder, node.inputs[1], size, RowScaling::kSymmetric);
      }
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace samebits
