// Rotary position embeddings: x * cos + concat(-second half of x, first half of x) * sin, with x of
// [batch, heads, tokens, size]. The fused node rounds as these nodes do, and like attention it
// wants tokens before heads.
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// Whether `value` is the part of x's last axis that starts at `start` and is half as long.
bool is_half_of(Rewriter& graph, ValueId value, ValueId x, int64_t start) {
  const Node* slice = graph.producer(value, "Slice");
  if (slice == nullptr || slice->input(0) != x || slice->input(3) == kNoValue) {
    return false;
  }
  const std::optional<Dims>& axes = graph[slice->input(3)].elements;
  return (axes == Dims{-1} || axes == Dims{3}) && graph[slice->input(1)].elements == Dims{start} &&
         (slice->input(4) == kNoValue || graph[slice->input(4)].elements == Dims{1}) &&
         graph[value].shape->back() * 2 == graph[x].shape->back();
}

bool is_quarter_turn_of(Rewriter& graph, ValueId value, ValueId x) {
  const Node* halves = graph.producer(value, "Concat");
  const Node* negated = halves != nullptr && halves->inputs.size() == 2
                            ? graph.producer(halves->input(0), "Neg")
                            : nullptr;
  return negated != nullptr && graph.rank(x) == 4 && graph.same_shape(value, x) &&
         graph[x].shape->back().is_constant() &&
         is_half_of(graph, negated->input(0), x, graph[x].shape->back().value() / 2) &&
         is_half_of(graph, halves->input(1), x, 0);
}

ValueId swapped(Rewriter& graph, ValueId x) {
  for (int rank = graph.rank(x); rank < 4; ++rank) {
    x = graph.emit("Unsqueeze", {x, graph.integers({0})});
  }
  return graph.emit("Transpose", {x}, {{"perm", Ints{0, 2, 1, 3}}});
}

}  // namespace

std::optional<ValueId> fuse_rotary(Rewriter& graph, const Node& node) {
  if (node.op != "Add" || graph[node.outputs[0]].dtype != DType::kFloat32 ||
      graph.rank(node.outputs[0]) != 4) {
    return std::nullopt;
  }
  for (const auto& [first, second] : either_order(node)) {
    const Node* straight = graph.producer(first, "Mul");
    const Node* turned = graph.producer(second, "Mul");
    if (straight == nullptr || turned == nullptr) {
      return std::nullopt;
    }
    for (const auto& [x, cosines] : either_order(*straight)) {
      for (const auto& [turn, sines] : either_order(*turned)) {
        if (is_quarter_turn_of(graph, turn, x) && graph.rank(cosines) > 0 &&
            graph.same_shape(cosines, sines) &&
            graph[cosines].shape->back() == graph[x].shape->back()) {
          return swapped(graph, graph.emit("Rotary", {swapped(graph, x), swapped(graph, cosines),
                                                      swapped(graph, sines)}));
        }
      }
    }
  }
  return std::nullopt;
}

}  // namespace samebits
