// LayerNormalization's broadcast operands and further outputs, and RMSNormalization.
#include "samebits/onnx/lift.h"

namespace samebits {

namespace {

constexpr float kDefaultEpsilon = 1e-5F;

// The mean over the node's axis and those after it, which stay, with size 1.
ValueId trailing_mean(GraphBuilder& graph, const SourceNode& node, ValueId x) {
  const int64_t axis = node.attributes.integer("axis", -1);
  const int rank = graph.rank(x);
  normalize_axis(axis, rank >= 0 ? rank : kMaxRank);  // throws if it is out of range
  if (axis >= 0 && rank < 0) {
    const ValueId axes = graph.emit(
        "Range", {integer_scalar(graph, axis), graph.emit("Size", {graph.emit("Shape", {x})}),
                  integer_scalar(graph, 1)});
    return graph.emit("ReduceMean", {x, axes});
  }
  Ints axes;
  for (int64_t from_end = axis < 0 ? axis : axis - rank; from_end < 0; ++from_end) {
    axes.push_back(from_end);
  }
  return graph.emit("ReduceMean", {x, graph.integers(axes)});
}

ValueId root_mean_square(GraphBuilder& graph, const SourceNode& node, ValueId x) {
  const ValueId mean = trailing_mean(graph, node, graph.emit("Mul", {x, x}));
  const ValueId epsilon = graph.scalar(node.attributes.real("epsilon", kDefaultEpsilon));
  return graph.emit("Sqrt", {graph.emit("Add", {mean, epsilon})});
}

// The kernel wants a gain and a bias of exactly the normalised shape; ONNX lets them broadcast.
ValueId normalise_layer(GraphBuilder& graph, const SourceNode& node) {
  const ValueId x = node.input(0);
  const int64_t axis = node.attributes.integer("axis", -1);
  const int rank = graph.rank(x);
  const auto fits = [&](ValueId value) {
    return value == kNoValue ||
           (axis >= -rank && axis < rank &&
            graph[value].shape == slice(*graph[x].shape, normalize_axis(axis, rank), rank));
  };
  Node norm = with_known_attributes(node);
  if (fits(node.input(1)) && fits(node.input(2))) {
    return graph.emit(norm, 1).front();
  }
  const ValueId shape = graph.emit("Shape", {x}, {{"start", axis}});
  norm.inputs = {
      x, graph.emit("ConstantOfShape", {shape}, {{"value", Tensor::of(std::vector{1.0F})}})};
  const ValueId gained = graph.emit("Mul", {graph.emit(norm, 1).front(), node.input(1)});
  return node.input(2) == kNoValue ? gained : graph.emit("Add", {gained, node.input(2)});
}

}  // namespace

std::vector<ValueId> lift_layer_norm(GraphBuilder& graph, const SourceNode& node) {
  const ValueId normalised = normalise_layer(graph, node);
  if (node.output_count == 1) {
    return {normalised};
  }
  const ValueId mean = trailing_mean(graph, node, node.input(0));
  const ValueId deviation = root_mean_square(graph, node, graph.emit("Sub", {node.input(0), mean}));
  return {normalised, mean, graph.emit("Reciprocal", {deviation})};
}

ValueId lift_rms_norm(GraphBuilder& graph, const SourceNode& node) {
  const ValueId x = node.input(0);
  return graph.emit("Mul",
                    {graph.emit("Div", {x, root_mean_square(graph, node, x)}), node.input(1)});
}

}  // namespace samebits
