// Untangles shape arithmetic from the tensors that it happens to read, so that those can be fused.
#include "samebits/nodes/kinds.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// The constant that makes a Reshape turn `from` into `to`, in which 0 copies an axis and -1 takes
// what is left. Nothing if it would need both, because that is ambiguous for an empty tensor.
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

// Asks for each size where it first appears, which is often an input of the model.
RewriteRule read_sizes_from_earliest() {
  return op("Shape", {any("x").known_rank()}).rewrite([](Rewriter& graph, Match& m) {
    const Dims& sizes = *graph[m.value()].elements;
    const auto has_earlier_carrier = [&](const Dim& dim) {
      return !dim.is_constant() && graph.carrier_of(dim).value().first != m["x"];
    };
    if (std::none_of(sizes.begin(), sizes.end(), has_earlier_carrier)) {
      return kNoValue;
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
  });
}

// Two reshapes become one, and a computed target becomes a constant.
RewriteRule simplify_reshape() {
  const Pattern x = any("x").known_rank();
  const Pattern reshape =
      op("Reshape", {op("Reshape", {x})}) | op("Reshape", {x, any().unless(constant())});
  return reshape.known_rank().rewrite([](Rewriter& graph, Match& m) {
    const auto target = constant_target(*graph[m["x"]].shape, *graph[m.value()].shape);
    return target ? graph.emit("Reshape", {m["x"], graph.integers(*target)}) : kNoValue;
  });
}

RewriteRule drop_no_op() {
  return [](Rewriter& graph, const Node& node) {
    const ValueId input = node.input(0);
    const ValueId output = node.outputs[0];
    const bool keeps_order = operator_of(node).is_view() || node.op == "Expand";
    const bool does_nothing = (keeps_order && graph.same_shape(input, output)) ||
                              (node.op == "Cast" && graph[input].dtype == graph[output].dtype) ||
                              (node.op == "Concat" && node.inputs.size() == 1);
    return does_nothing ? input : kNoValue;
  };
}

}  // namespace samebits
