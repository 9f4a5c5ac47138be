// Rotary position embeddings, with x of [batch, heads, tokens, size]. The fused node rounds as the
// separate nodes do.
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// A list of one index, as Slice takes them.
Pattern only(int64_t index) {
  return any().where([=](Rewriter& graph, ValueId x) { return graph[x].elements == Dims{index}; });
}

// The half of x's last axis that begins at `start`.
Pattern half_from(const Pattern& start) {
  return op("Slice", {"x", start, any(), only(-1) | only(3), absent() | only(1)})
      .rank(4)
      .where([](Rewriter& graph, ValueId half, Match& m) {
        return graph[half].shape->back() * 2 == graph[m["x"]].shape->back();
      });
}

ValueId rotary_operand(Rewriter& graph, ValueId x) {
  for (int rank = graph.rank(x); rank < 4; ++rank) {
    x = graph.emit("Unsqueeze", {x, graph.integers({0})});
  }
  return swap_tokens_and_heads(graph, x);
}

}  // namespace

RewriteRule fuse_rotary() {
  const Pattern turned =
      op("Concat", {op("Neg", {half_from("middle")}), half_from(only(0)), absent()});
  const Pattern rotary = any("x").rank(4) * "cos" + turned.as("turned") * "sin";
  return rotary.dtype(DType::kFloat32).rank(4).rewrite([](Rewriter& graph, Match& m) {
    const Dim& size = graph[m["x"]].shape->back();
    if (!size.is_constant() || graph[m["middle"]].elements != Dims{size.value() / 2} ||
        !graph.same_shape(m["turned"], m["x"]) || !graph.same_shape(m["cos"], m["sin"]) ||
        graph.rank(m["cos"]) == 0 || graph[m["cos"]].shape->back() != size) {
      return kNoValue;
    }
    const ValueId fused =
        graph.emit("Rotary", {rotary_operand(graph, m["x"]), rotary_operand(graph, m["cos"]),
                              rotary_operand(graph, m["sin"])});
    return swap_tokens_and_heads(graph, fused);
  });
}

}  // namespace samebits
