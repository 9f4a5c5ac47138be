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

bool is_pool(const Node& node) {
  return node.op == "MaxPool" || node.op == "AveragePool" || node.op == "GlobalMaxPool" ||
         node.op == "GlobalAveragePool";
}

bool is_quantized_operator(const Node& node) {
  return node.op.ends_with("uantizeLinear") || node.op == "MatMulInteger" ||
         node.op == "ConvInteger";
}

bool only_moves_elements(const GraphBuilder& graph, const Node& node) {
  const std::string& op = node.op;
  if (op == "Pad") {
    return node.input(2) == kNoValue || graph.scalar_of(node.input(2)) == 0.0F;
  }
  if (op == "Resize") {
    return node.attributes.text("mode", "nearest") == "nearest" &&
           node.attributes.text("coordinate_transformation_mode", "") != "tf_crop_and_resize";
  }
  return node.outputs.size() == 1 &&
         (operator_of(node).run == nullptr || op == "Transpose" || op == "Slice" ||
          op == "Gather" || op == "MaxPool" || op == "GlobalMaxPool");
}

}  // namespace samebits
