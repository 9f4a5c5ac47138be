// Attention is softmax(Q K' scaled and masked) V, with tensors of [batch, heads, tokens, size].
//
// The fused node wants tokens before heads, so this rule wraps it in transposes. Those cancel
// against the ones that split and join the heads, however the exporter wrote them.
#include <cmath>

#include "samebits/nodes/kinds.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

constexpr int kSearchDepth = 6;
// Filling a score with less than this is the same as adding it: the score is lost in rounding.
constexpr float kSwallowsScores = -1e30F;

// A factor that is moved across the product must not make that overflow or vanish.
constexpr float kLargestFactor = 1e4F;

struct Scores {
  const Node* product;
  float scale = 1;
  // The nodes that mask the scores, first to last.
  std::vector<Match> masks = {};
};

// Matches x * c, c * x and x / c, with a scalar constant c.
Match scaling(Rewriter& graph, ValueId value) {
  static const Pattern factor = scalar("c").where([](Rewriter& graph, ValueId c, Match& m) {
    const float size = std::abs(*graph.scalar_of(c));
    return size < kLargestFactor && size > 1 / kLargestFactor &&
           graph.same_shape(m["x"], m.value());
  });
  static const Pattern scaled = ("x" * factor) | ("x" / factor);
  return scaled.match(graph, value);
}

float factor_of(Rewriter& graph, const Match& scaled) {
  const float c = *graph.scalar_of(scaled["c"]);
  return scaled.root().op == "Mul" ? c : 1 / c;
}

std::optional<Scores> trace_scores(Rewriter& graph, ValueId value, int depth) {
  static const Pattern fill = scalar().where(
      [](Rewriter& graph, ValueId c) { return graph.scalar_of(c) < kSwallowsScores; });
  static const Pattern masked = (any("scores") + "mask") | op("Where", {any(), "scores", fill}) |
                                op("Where", {any(), fill, "scores"});
  if (depth == 0) {
    return std::nullopt;
  }
  if (const Node* product = graph.producer(value, "MatMul")) {
    return Scores{product};
  }
  if (const Match scaled = scaling(graph, value)) {
    const std::optional<Scores> scores = trace_scores(graph, scaled["x"], depth - 1);
    if (scores && scores->masks.empty()) {
      return Scores{scores->product, scores->scale * factor_of(graph, scaled)};
    }
  }
  for (const Match& m : masked.matches(graph, value)) {
    if (std::optional<Scores> scores = trace_scores(graph, m["scores"], depth - 1)) {
      scores->masks.push_back(m);
      return scores;
    }
  }
  return std::nullopt;
}

// One tensor to add to the scores: what the masking nodes would make of scores that are all 0.
ValueId emit_mask(Rewriter& graph, const std::vector<Match>& masks) {
  ValueId mask = kNoValue;
  for (const Match& m : masks) {
    if (m.has("mask")) {
      mask = mask == kNoValue ? m["mask"] : graph.emit("Add", {mask, m["mask"]});
      continue;
    }
    // A fill replaces the earlier terms too: added to one, it could overflow.
    std::vector<ValueId> inputs = m.root().inputs;
    inputs[inputs[1] == m["scores"] ? 1 : 2] = mask == kNoValue ? graph.scalar(0) : mask;
    mask = graph.emit("Where", inputs);
  }
  return mask;
}

// An operand without its constant factors, which are moved into `scale`.
ValueId unscaled(Rewriter& graph, ValueId value, float& scale) {
  while (const Match scaled = scaling(graph, value)) {
    value = scaled["x"];
    scale *= factor_of(graph, scaled);
  }
  return value;
}

// How often a match of share_heads' pattern repeats each head of "x"; 0 if it does something else.
int64_t repeats_of(Rewriter& graph, const Match& m) {
  if (!m || transpose_order(m.root(), 4) != Shape{0, 2, 1, 3}) {
    return 0;
  }
  const Dims& x = *graph[m["x"]].shape;
  const Dim group = (*graph[m["copies"]].shape)[2];
  const bool repeats = group.is_constant() &&
                       graph[m["widened"]].shape == Dims{x[0], x[1], 1, x[2], x[3]} &&
                       graph[m["copies"]].shape == Dims{x[0], x[1], group, x[2], x[3]} &&
                       graph[m["merged"]].shape == Dims{x[0], x[1] * group, x[2], x[3]};
  return repeats ? group.value() : 0;
}

}  // namespace

// Grouped-query attention: several query heads read one head of keys and values, with no copies.
RewriteRule share_heads() {
  const Pattern copies = op("Expand", {op("Unsqueeze", {any("x").rank(4)}).as("widened")}).rank(5);
  const Pattern repeated = op("Transpose", {op("Reshape", {copies.as("copies")}).as("merged")});
  return op("Attention", {"q", "k", "v"}).rewrite([=](Rewriter& graph, Match& m) {
    const Match keys = repeated.match(graph, m["k"]);
    const Match values = repeated.match(graph, m["v"]);
    const int64_t group = repeats_of(graph, keys);
    const auto heads = [&](const char* name) { return (*graph[m[name]].shape)[2]; };
    if (m.root().attributes.contains("group") || group < 2 || group != repeats_of(graph, values) ||
        heads("q") != heads("k") || heads("q") != heads("v")) {
      return kNoValue;
    }
    Node shared = m.root();
    shared.inputs[1] = swap_tokens_and_heads(graph, keys["x"]);
    shared.inputs[2] = swap_tokens_and_heads(graph, values["x"]);
    shared.attributes["group"] = group;
    return graph.emit(shared, 1).front();
  });
}

namespace {

// The functions count heads and tokens by the query, which must therefore not broadcast. They are
// axes 1 and 2 in either order.
bool is_whole_query(Rewriter& graph, ValueId query, ValueId result, int head_axis) {
  if (graph.rank(query) != 4 || graph.rank(result) != 4) {
    return false;
  }
  const Dims& own = *graph[query].shape;
  const Dims& wanted = *graph[result].shape;
  const int token_axis = 3 - head_axis;
  return own[head_axis] == wanted[head_axis] && (own[token_axis] != 1 || wanted[token_axis] == 1);
}

ValueId emit_in_integers(Rewriter& graph, Node attention) {
  attention.attributes["code_bits"] = int64_t{16};
  if (attention.input(3) == kNoValue) {
    attention.inputs.resize(3);
    attention.inputs.push_back(graph.scalar(0));
  }
  return graph.emit(std::move(attention), 1).front();
}

RewriteRule attention_rule(bool is_integer) {
  const Pattern softmax = op("Softmax", {"scores"}).as("softmax");
  const Pattern nan_as_zero = op("Where", {op("IsNaN", {softmax}), 0.0F, "softmax"});
  const Pattern attention = op("MatMul", {(softmax | nan_as_zero).as("weights"), "values"});
  return attention.rewrite([=](Rewriter& graph, Match& m) {
    const auto miss = [&](const char* why) {
      return graph.report("attention", m.node("softmax"), why);
    };
    std::optional<Scores> scores = trace_scores(graph, m["scores"], kSearchDepth);
    if (!scores) {
      return miss(
          "the scores are not a product that is scaled by constants and then masked, by adding or "
          "by filling with less than -1e30");
    }
    const Node& product = *scores->product;
    for (const ValueId value : {product.input(0), product.input(1), m["weights"], m["values"]}) {
      if (graph.rank(value) != 4) {
        return miss("its tensors are not [batch, heads, tokens, size]");
      }
    }
    if (normalize_axis(m.node("softmax").attributes.integer("axis", -1), 4) != 3) {
      return miss("the softmax is not over the keys");
    }
    if (!graph.is_used_once(m["weights"])) {
      return miss("the attention weights are also used elsewhere");
    }
    if (is_integer && !is_whole_query(graph, product.input(0), m.value(), 1)) {
      return kNoValue;
    }
    graph.set_node_name(m.node("softmax").name);
    const ValueId query =
        swap_tokens_and_heads(graph, unscaled(graph, product.input(0), scores->scale));
    const ValueId key = graph.emit("Transpose", {unscaled(graph, product.input(1), scores->scale)},
                                   {{"perm", Ints{0, 3, 1, 2}}});
    const ValueId value = swap_tokens_and_heads(graph, m["values"]);
    const Node fused{
        "Attention",
        "",
        {query, key, value, emit_mask(graph, scores->masks)},
        {},
        {{"scale", scores->scale}, {"nan_rows_are_zero", int64_t{m["weights"] != m["softmax"]}}}};
    return swap_tokens_and_heads(
        graph, is_integer ? emit_in_integers(graph, fused) : graph.emit(fused, 1).front());
  });
}

}  // namespace

RewriteRule fuse_attention() { return attention_rule(false); }
RewriteRule fuse_integer_attention() { return attention_rule(true); }

RewriteRule round_attention() {
  return op("Attention", {"query"}).rewrite([](Rewriter& graph, Match& m) {
    return m.root().attributes.contains("code_bits") ||
                   !is_whole_query(graph, m["query"], m.value(), 2)
               ? kNoValue
               : emit_in_integers(graph, m.root());
  });
}

}  // namespace samebits
