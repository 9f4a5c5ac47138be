#include "samebits/nodes/kinds.h"

#include <cmath>

#include "samebits/nodes/operator.h"

namespace samebits {

std::optional<Clamp> clamp_of(const GraphBuilder& graph, const Node& node) {
  if (node.op == "Relu") {
    return Clamp{node.input(0), {.low = 0}};
  }
  if (node.op != "Max" && node.op != "Min") {
    return std::nullopt;
  }
  for (const size_t side : {0, 1}) {
    const ValueId x = node.input(side);
    const ValueId limit = node.input(1 - side);
    const std::optional<float> bound = graph.scalar_of(limit);
    if (bound && !std::isnan(*bound) && graph.rank(limit) <= std::max(graph.rank(x), 0)) {
      return Clamp{x, node.op == "Max" ? Bounds{.low = *bound} : Bounds{.high = *bound}};
    }
  }
  return std::nullopt;
}

bool only_moves_elements(const GraphBuilder& graph, const Node& node) {
  const Operator& op = operator_of(node);
  return node.outputs.size() == 1 &&
         (op.is_view() || (op.moves_elements != nullptr && op.moves_elements(graph, node)));
}

}  // namespace samebits
