#include "samebits/onnx/lift_vision.h"

namespace samebits {

ValueId lift_batch_norm(GraphBuilder& graph, const SourceNode& node) {
  if (node.attributes.integer("training_mode", 0) != 0) {
    throw ValueError("in ", node.label(), ", training mode is on; export the model in eval mode");
  }
  const ValueId x = node.input(0);
  if (graph.rank(x) < 1) {
    throw ValueError(
        "in ", node.label(),
        ", the input's number of axes is not known; declare the shapes of the model's inputs");
  }
  Ints shape(std::max(graph.rank(x) - 1, 1), 1);
  shape[0] = -1;
  const auto by_channel = [&](ValueId list) {
    return graph.emit("Reshape", {list, graph.integers(shape)});
  };
  const ValueId variance =
      graph.emit("Add", {node.input(4), graph.scalar(node.attributes.real("epsilon", 1e-5F))});
  const ValueId gain = graph.emit("Div", {node.input(1), graph.emit("Sqrt", {variance})});
  const ValueId shift =
      graph.emit("Sub", {node.input(2), graph.emit("Mul", {node.input(3), gain})});
  return graph.emit("Add", {graph.emit("Mul", {x, by_channel(gain)}), by_channel(shift)});
}

ValueId lift_hard_sigmoid(GraphBuilder& graph, const SourceNode& node) {
  const ValueId scaled =
      graph.emit("Mul", {node.input(0), graph.scalar(node.attributes.real("alpha", 0.2F))});
  const ValueId line =
      graph.emit("Add", {scaled, graph.scalar(node.attributes.real("beta", 0.5F))});
  return graph.emit("Min", {graph.emit("Max", {line, graph.scalar(0)}), graph.scalar(1)});
}

}  // namespace samebits
