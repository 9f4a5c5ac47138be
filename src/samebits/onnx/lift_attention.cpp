// ONNX's Attention operator (opset 23) written out, so that a quantized file can say it in
// opset 21. The attention pass fuses it again, like any other spelling.
#include <limits>

#include "samebits/onnx/lift_formula.h"

namespace samebits::lifts {

namespace {

constexpr float kHiddenScore = -std::numeric_limits<float>::infinity();
constexpr int64_t kOpsetWithShortMasks = 24;

enum AttentionInput : uint8_t { kQuery, kKey, kValue, kMask, kPastKey, kPastValue, kKeyCounts };

void check_inputs(const Source& node) {
  node.require(!node[kPastKey] == !node[kPastValue],
               "past_key and past_value must be given together");
  node.require(!node[kPastKey] || !node[kKeyCounts],
               "nonpad_kv_seqlen cannot be combined with past_key");
  const int64_t stage = node.attributes.integer("qk_matmul_output_mode", 0);
  node.require(stage >= 0 && stage <= 3, "qk_matmul_output_mode must be from 0 to 3");
  for (const AttentionInput input : {kQuery, kKey, kValue}) {
    node.require(node[input].rank() == 3 || node[input].rank() == 4,
                 "the query, key and value must be known to have 3 or 4 axes");
  }
}

// The input as [batch, heads, tokens, size], after the tokens of `past` if that is given.
Expr split_heads(const Source& node, AttentionInput input, Expr past = {}) {
  Expr x = node[input];
  if (x.rank() != 4) {
    x = heads_first(x, node.attributes.integer(input == kQuery ? "q_num_heads" : "kv_num_heads"));
  }
  return past ? emit("Concat", {past, x}, {{"axis", 2}}) : x;
}

// Gives each head of the query the head of x that its group shares.
Expr repeat_heads(Expr x, Expr query) {
  if (x.rank() == 4 && ((*x->shape)[1] == 1 || (*x->shape)[1] == (*query->shape)[1])) {
    return x;
  }
  const Expr heads = size_of_axis(query, 1);
  const Expr group = heads / size_of_axis(x, 1);
  const Expr repeated = emit("Expand", {unsqueezed(x, {2}), join_lists({group, Ints{1, 1}})});
  return reshape_to(repeated, {size_of_axis(x, 0), heads, size_of_axis(x, 2), size_of_axis(x, 3)});
}

Expr scale_of(const Source& node, Expr query) {
  if (const auto* scale = node.attributes.find_as<float>("scale")) {
    return node.constant(*scale);
  }
  return emit("Reciprocal", {emit("Sqrt", {cast_to(size_of_axis(query, 3), DType::kFloat32)})});
}

Expr additive(Expr mask) {
  return mask->dtype == DType::kBool ? emit("Where", {mask, 0.0F, kHiddenScore}) : mask;
}

// A mask that is shorter than the keys hides the rest of them.
Expr given_mask(const Source& node, Expr key) {
  const Expr mask = additive(node[kMask]);
  if (node.opset < kOpsetWithShortMasks || mask.rank() == 0 ||
      (mask.rank() > 0 && key.rank() == 4 && mask->shape->back() == (*key->shape)[2])) {
    return mask;
  }
  const Expr none = node.constant(Ints{0});
  const Expr missing = emit("Sub", {size_of_axis(key, 2), size_of_axis(mask, -1)});
  return emit("Pad",
              {mask, join_lists({none, emit("Max", {missing, none})}), kHiddenScore, Ints{-1}});
}

Expr key_counts(const Source& node) { return reshaped(node[kKeyCounts], {-1, 1, 1, 1}); }

// Where each query stands among the keys, as a column.
Expr query_positions(const Source& node, Expr query) {
  const Expr own = unsqueezed(positions_up_to(size_of_axis(query, 2)), {1});
  if (node[kPastKey]) {
    return own + size_of_axis(node[kPastKey], 2);
  }
  return node[kKeyCounts] ? own + emit("Sub", {key_counts(node), size_of_axis(query, 2)}) : own;
}

// The keys that causality, the window and the counts leave visible; nothing if that is all.
Expr visible_keys(const Source& node, Expr query, Expr key) {
  Expr visible;
  const auto keep = [&](const char* comparison, Expr bound) {
    const Expr holds = emit(comparison, {positions_up_to(size_of_axis(key, 2)), bound});
    visible = visible ? emit("And", {visible, holds}) : holds;
  };
  const int64_t left = node.attributes.integer("left_window_size", -1);
  const int64_t right =
      node.flag("is_causal") ? 0 : node.attributes.integer("right_window_size", -1);
  if (left >= 0) {
    keep("GreaterOrEqual", query_positions(node, query) + -std::min<int64_t>(left, INT32_MAX));
  }
  if (right >= 0) {
    keep("LessOrEqual", query_positions(node, query) + std::min<int64_t>(right, INT32_MAX));
  }
  if (node[kKeyCounts]) {
    keep("Less", key_counts(node));
  }
  return visible;
}

}  // namespace

Exprs lift_attention(const Source& node) {
  check_inputs(node);
  const Expr query = split_heads(node, kQuery);
  const Expr key = split_heads(node, kKey, node[kPastKey]);
  const Expr value = split_heads(node, kValue, node[kPastValue]);
  const Expr products = emit("MatMul", {query, transposed(repeat_heads(key, query), {0, 1, 3, 2})});
  const Expr scores = products * scale_of(node, query);
  Expr capped = scores;
  if (const float limit = node.attributes.real("softcap", 0); limit > 0) {
    const Expr cap = node.constant(limit);
    capped = emit("Tanh", {scores / cap}) * cap;
  }
  Expr masked = node[kMask] ? capped + given_mask(node, key) : capped;
  if (const Expr visible = visible_keys(node, query, key)) {
    masked = masked + additive(visible);
  }
  Expr weights = emit("Softmax", {masked});
  weights = emit("Where", {emit("IsNaN", {weights}), 0.0F, weights});
  Expr result = emit("MatMul", {weights, repeat_heads(value, query)});
  if (node[kQuery].rank() == 3) {
    result = heads_joined(result);
  }
  const std::array stages{scores, capped, masked, weights};
  return {result, key, value, stages[node.attributes.integer("qk_matmul_output_mode", 0)]};
}

}  // namespace samebits::lifts
