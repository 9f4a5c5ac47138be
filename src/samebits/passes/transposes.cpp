// Reduces chains of transposes and reshapes to one transpose, or to none.
#include "samebits/nodes/kinds.h"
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

RewriteRule merge_transposes() {
  const Pattern input = (op("Transpose", {"x"}).as("earlier") | "x").known_rank().as("input");
  return op("Transpose", {input}).rewrite([](Rewriter& graph, Match& m) {
    const Shape order = transpose_order(m.root(), graph.rank(m["input"]));
    if (m.has("earlier")) {
      return emit_transpose(graph, m["x"],
                            permuted(transpose_order(m.node("earlier"), order.rank()), order));
    }
    return std::is_sorted(order.begin(), order.end()) ? m["x"] : kNoValue;
  });
}

// The first reshape merges axes and the last restores them, so the transpose alone would do.
RewriteRule unmerge_transposed_axes() {
  const Pattern merged = op("Reshape", {any("x").known_rank()}).known_rank().as("merged");
  const Pattern restored = op("Reshape", {op("Transpose", {merged}).as("transpose")});
  return restored.rewrite([](Rewriter& graph, Match& m) {
    const Dims& fine = *graph[m["x"]].shape;
    const auto groups = merged_groups(fine, *graph[m["merged"]].shape);
    if (!groups) {
      return kNoValue;
    }
    Shape order;
    Dims shape;
    for (const int64_t group : transpose_order(m.node("transpose"), graph.rank(m["merged"]))) {
      for (const int64_t axis : (*groups)[group]) {
        order.push_back(axis);
        shape.push_back(fine[axis]);
      }
    }
    return graph[m.value()].shape == shape ? emit_transpose(graph, m["x"], order) : kNoValue;
  });
}

}  // namespace samebits
