// softmax(Q K' scaled and masked) V, with tensors of [batch, heads, tokens, size].
//
// The fused node wants tokens before heads, so this rule wraps it in transposes. Those cancel
// against the ones that split and join the heads, however the exporter wrote them.
#include <cmath>

#include "samebits/nodes/layout.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

constexpr int kSearchDepth = 6;
// Filling a score with less than this is the same as adding it: the score is lost in rounding.
constexpr float kSwallowsScores = -1e30F;

// A factor that is moved across the product must not make that overflow or vanish.
constexpr float kLargestFactor = 1e4F;

// Something that is added to the scores: a tensor, or `fill` where a condition is or is not met.
struct MaskTerm {
  ValueId value;
  ValueId condition = kNoValue;
  bool fills_where_true = false;
};

struct Scores {
  const Node* product;
  float scale = 1;
  std::vector<MaskTerm> masks = {};
};

// For x * c, c * x and x / c with a scalar constant: x and the factor.
std::optional<std::pair<ValueId, float>> scaling(Rewriter& graph, ValueId value) {
  const Node* node = graph.producer(value);
  if (node == nullptr || (node->op != "Mul" && node->op != "Div")) {
    return std::nullopt;
  }
  for (const auto& [x, other] : either_order(*node)) {
    const std::optional<float> constant = graph.scalar_of(other);
    const bool is_moderate = constant && std::abs(*constant) < kLargestFactor &&
                             std::abs(*constant) > 1 / kLargestFactor;
    if (is_moderate && graph.same_shape(x, value) && (node->op == "Mul" || x == node->input(0))) {
      return std::pair(x, node->op == "Mul" ? *constant : 1 / *constant);
    }
  }
  return std::nullopt;
}

std::optional<Scores> trace_scores(Rewriter& graph, ValueId value, int depth) {
  const Node* node = graph.producer(value);
  if (node == nullptr || depth == 0) {
    return std::nullopt;
  }
  if (node->op == "MatMul") {
    return Scores{node};
  }
  if (const auto scaled = scaling(graph, value)) {
    std::optional<Scores> scores = trace_scores(graph, scaled->first, depth - 1);
    if (!scores || !scores->masks.empty()) {
      return std::nullopt;
    }
    scores->scale *= scaled->second;
    return scores;
  }
  if (node->op != "Add" && node->op != "Where") {
    return std::nullopt;
  }
  const size_t first = node->op == "Where" ? 1 : 0;
  for (const size_t side : {first, first + 1}) {
    const ValueId other = node->input(2 * first + 1 - side);
    if (node->op == "Where" && !(graph.scalar_of(other).value_or(0) < kSwallowsScores)) {
      continue;
    }
    if (std::optional<Scores> scores = trace_scores(graph, node->input(side), depth - 1)) {
      scores->masks.push_back({other, node->op == "Where" ? node->input(0) : kNoValue, side == 2});
      return scores;
    }
  }
  return std::nullopt;
}

ValueId emit_mask(Rewriter& graph, const std::vector<MaskTerm>& terms) {
  ValueId mask = kNoValue;
  for (const MaskTerm& term : terms) {
    if (term.condition == kNoValue) {
      mask = mask == kNoValue ? term.value : graph.emit("Add", {mask, term.value});
      continue;
    }
    // A fill replaces the earlier terms too: added to one, it could overflow.
    const ValueId kept = mask == kNoValue ? graph.scalar(0) : mask;
    mask = graph.emit("Where", {term.condition, term.fills_where_true ? term.value : kept,
                                term.fills_where_true ? kept : term.value});
  }
  return mask;
}

// Moves an operand's constant factors into `scale`, and its axes into `order`.
ValueId emit_operand(Rewriter& graph, ValueId value, const Ints& order, float& scale) {
  while (const auto scaled = scaling(graph, value)) {
    value = scaled->first;
    scale *= scaled->second;
  }
  return graph.emit("Transpose", {value}, {{"perm", order}});
}

// p, if `value` is Where(IsNaN(p), 0, p).
ValueId guarded_against_nan(Rewriter& graph, ValueId value) {
  const Node* where = graph.producer(value, "Where");
  const Node* test = where != nullptr ? graph.producer(where->input(0), "IsNaN") : nullptr;
  const bool guards = test != nullptr && test->input(0) == where->input(2) &&
                      graph.scalar_of(where->input(1)) == 0.0F;
  return guards ? where->input(2) : kNoValue;
}

// If an operand of the fused node repeats each head of a tensor: that tensor, and how often.
std::optional<std::pair<ValueId, int64_t>> repeated_heads(Rewriter& graph, ValueId operand) {
  const Node* swap = graph.producer(operand, "Transpose");
  const Node* merge = swap != nullptr && transpose_order(*swap, 4) == Shape{0, 2, 1, 3}
                          ? graph.producer(swap->input(0), "Reshape")
                          : nullptr;
  const Node* expand = merge != nullptr ? graph.producer(merge->input(0), "Expand") : nullptr;
  const Node* widen = expand != nullptr ? graph.producer(expand->input(0), "Unsqueeze") : nullptr;
  if (widen == nullptr || graph.rank(widen->input(0)) != 4 || graph.rank(expand->outputs[0]) != 5) {
    return std::nullopt;
  }
  Dims own = *graph[widen->input(0)].shape;
  const Dim group = (*graph[expand->outputs[0]].shape)[2];
  if (!group.is_constant() || group.value() < 2 ||
      graph[expand->outputs[0]].shape != Dims{own[0], own[1], group, own[2], own[3]} ||
      graph[widen->outputs[0]].shape != Dims{own[0], own[1], 1, own[2], own[3]}) {
    return std::nullopt;
  }
  own[1] = own[1] * group;
  return graph[merge->outputs[0]].shape == own
             ? std::optional(std::pair(widen->input(0), group.value()))
             : std::nullopt;
}

}  // namespace

std::optional<ValueId> share_heads(Rewriter& graph, const Node& node) {
  const auto keys = node.op == "Attention" && !node.attributes.contains("group")
                        ? repeated_heads(graph, node.input(1))
                        : std::nullopt;
  const auto values = keys ? repeated_heads(graph, node.input(2)) : std::nullopt;
  if (!values || keys->second != values->second ||
      (*graph[node.input(0)].shape)[2] != (*graph[node.input(1)].shape)[2] ||
      (*graph[node.input(0)].shape)[2] != (*graph[node.input(2)].shape)[2]) {
    return std::nullopt;
  }
  Node shared = node;
  shared.inputs[1] = graph.emit("Transpose", {keys->first}, {{"perm", Ints{0, 2, 1, 3}}});
  shared.inputs[2] = graph.emit("Transpose", {values->first}, {{"perm", Ints{0, 2, 1, 3}}});
  shared.attributes["group"] = keys->second;
  return graph.emit(shared, 1).front();
}

std::optional<ValueId> fuse_attention(Rewriter& graph, const Node& node) {
  if (node.op != "MatMul") {
    return std::nullopt;
  }
  const ValueId guarded = guarded_against_nan(graph, node.input(0));
  const Node* softmax = graph.producer(guarded != kNoValue ? guarded : node.input(0), "Softmax");
  if (softmax == nullptr) {
    return std::nullopt;
  }
  const auto miss = [&](const char* reason) {
    graph.report("attention", *softmax, reason);
    return std::nullopt;
  };
  std::optional<Scores> scores = trace_scores(graph, softmax->input(0), kSearchDepth);
  if (!scores) {
    return miss(
        "the scores are not a product that is scaled by constants and then masked, by adding or by "
        "filling with less than -1e30");
  }
  for (const ValueId value :
       {scores->product->input(0), scores->product->input(1), node.input(0), node.input(1)}) {
    if (graph.rank(value) != 4) {
      return miss("its tensors are not [batch, heads, tokens, size]");
    }
  }
  if (normalize_axis(softmax->attributes.integer("axis", -1), 4) != 3) {
    return miss("the softmax is not over the keys");
  }
  if (!graph.is_used_once(node.input(0))) {
    return miss("the attention weights are also used elsewhere");
  }
  const Ints swap_tokens_and_heads{0, 2, 1, 3};
  graph.set_node_name(softmax->name);
  const ValueId query =
      emit_operand(graph, scores->product->input(0), swap_tokens_and_heads, scores->scale);
  const ValueId key = emit_operand(graph, scores->product->input(1), {0, 3, 1, 2}, scores->scale);
  const ValueId value = graph.emit("Transpose", {node.input(1)}, {{"perm", swap_tokens_and_heads}});
  const ValueId fused =
      graph.emit("Attention", {query, key, value, emit_mask(graph, scores->masks)},
                 {{"scale", scores->scale}, {"nan_rows_are_zero", int64_t{guarded != kNoValue}}});
  return graph.emit("Transpose", {fused}, {{"perm", swap_tokens_and_heads}});
}

}  // namespace samebits
