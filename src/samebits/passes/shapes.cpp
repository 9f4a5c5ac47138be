// Untangles shape arithmetic from the tensors that it happens to read, so that those can be fused.
#include "samebits/nodes/generators.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// Reshape's own notation: 0 copies an axis and -1 takes what is left. Both at once are ambiguous
// for an empty tensor, so that is not used.
std::optional<Ints> constant_target(const Dims& from, const Dims& to) {
  Ints target;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (to[axis] == 0) {
      return std::nullopt;
    }
    const bool copied = axis < from.size() && from[axis] == to[axis];
    target.push_back(to[axis].is_constant() ? to[axis].value() : (copied ? 0 : -1));
  }
  const auto free_axes = std::count(target.begin(), target.end(), -1);
  const bool clear =
      free_axes == 0 || (free_axes == 1 && std::count(target.begin(), target.end(), 0) == 0);
  return clear && product(from) == product(to) && !product(to).is_unknown() ? std::optional(target)
                                                                            : std::nullopt;
}

}  // namespace

std::optional<ValueId> read_sizes_from_earliest(Rewriter& graph, const Node& node) {
  if (node.op != "Shape" || graph.rank(node.input(0)) < 0) {
    return std::nullopt;
  }
  const Dims& sizes = *graph[node.outputs[0]].elements;
  const auto has_earlier_carrier = [&](const Dim& dim) {
    return !dim.is_constant() && graph.carrier_of(dim).value().first != node.input(0);
  };
  if (std::none_of(sizes.begin(), sizes.end(), has_earlier_carrier)) {
    return std::nullopt;
  }
  std::vector<ValueId> parts;
  for (const Dim& dim : sizes) {
    if (dim.is_constant()) {
      parts.push_back(graph.integers({dim.value()}));
    } else {
      const auto [carrier, axis] = graph.carrier_of(dim).value();
      parts.push_back(graph.emit("Shape", {carrier}, {{"start", axis}, {"end", axis + 1}}));
    }
  }
  return graph.emit("Concat", parts, {{"axis", int64_t{0}}});
}

std::optional<ValueId> simplify_reshape(Rewriter& graph, const Node& node) {
  if (node.op != "Reshape" || graph.rank(node.outputs[0]) < 0) {
    return std::nullopt;
  }
  const Dims& shape = *graph[node.outputs[0]].shape;
  const Node* earlier = graph.producer(node.input(0), "Reshape");
  for (const ValueId source : {earlier != nullptr ? earlier->input(0) : kNoValue,
                               graph[node.input(1)].constant ? kNoValue : node.input(0)}) {
    if (source == kNoValue || graph.rank(source) < 0) {
      continue;
    }
    if (const std::optional<Ints> target = constant_target(*graph[source].shape, shape)) {
      return graph.emit("Reshape", {source, graph.integers(*target)});
    }
  }
  return std::nullopt;
}

std::optional<ValueId> drop_no_op(Rewriter& graph, const Node& node) {
  const ValueId input = node.input(0);
  const ValueId output = node.outputs[0];
  const bool keeps_order = operator_of(node).run == nullptr || node.op == "Expand";
  if ((keeps_order && graph.same_shape(input, output)) ||
      (node.op == "Cast" && graph[input].dtype == graph[output].dtype) ||
      (node.op == "Concat" && node.inputs.size() == 1)) {
    return input;
  }
  return std::nullopt;
}

}  // namespace samebits
