// Reduces chains of transposes and reshapes to one transpose, or to none.
#include "samebits/nodes/layout.h"
#include "samebits/ops/strided.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

ValueId emit_transpose(Rewriter& graph, ValueId x, const Shape& order) {
  if (std::is_sorted(order.begin(), order.end())) {
    return x;
  }
  return graph.emit("Transpose", {x}, {{"perm", Ints(order.begin(), order.end())}});
}

// For each axis of `merged`, the consecutive axes of `fine` that it is made of.
std::optional<std::vector<Ints>> merged_groups(const Dims& fine, const Dims& merged) {
  std::vector<Ints> groups;
  int64_t next = 0;
  for (const Dim& size : merged) {
    Ints& group = groups.emplace_back();
    Dim covered;
    while (next < std::ssize(fine) && (group.empty() || covered != size)) {
      covered = covered * fine[next];
      group.push_back(next++);
    }
    if (covered != size) {
      return std::nullopt;
    }
  }
  return next == std::ssize(fine) ? std::optional(groups) : std::nullopt;
}

}  // namespace

std::optional<ValueId> merge_transposes(Rewriter& graph, const Node& node) {
  if (node.op != "Transpose" || graph.rank(node.input(0)) < 0) {
    return std::nullopt;
  }
  const Shape order = transpose_order(node, graph.rank(node.input(0)));
  if (const Node* earlier = graph.producer(node.input(0), "Transpose")) {
    return emit_transpose(graph, earlier->input(0),
                          permuted(transpose_order(*earlier, order.rank()), order));
  }
  return std::is_sorted(order.begin(), order.end()) ? std::optional(node.input(0)) : std::nullopt;
}

// Reshape(Transpose(Reshape(x))), where the first reshape merges axes and the last restores them.
std::optional<ValueId> unmerge_transposed_axes(Rewriter& graph, const Node& node) {
  const Node* transpose =
      node.op == "Reshape" ? graph.producer(node.input(0), "Transpose") : nullptr;
  const Node* merge =
      transpose != nullptr ? graph.producer(transpose->input(0), "Reshape") : nullptr;
  if (merge == nullptr || graph.rank(merge->input(0)) < 0 || graph.rank(merge->outputs[0]) < 0) {
    return std::nullopt;
  }
  const Dims& fine = *graph[merge->input(0)].shape;
  const auto groups = merged_groups(fine, *graph[merge->outputs[0]].shape);
  if (!groups) {
    return std::nullopt;
  }
  Shape order;
  Dims shape;
  for (const int64_t group : transpose_order(*transpose, graph.rank(merge->outputs[0]))) {
    for (const int64_t axis : (*groups)[group]) {
      order.push_back(axis);
      shape.push_back(fine[axis]);
    }
  }
  if (graph[node.outputs[0]].shape != shape) {
    return std::nullopt;
  }
  return emit_transpose(graph, merge->input(0), order);
}

}  // namespace samebits
