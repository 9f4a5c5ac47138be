// ONNX's Attention operator (opset 23) written out, so that a quantized file can say it in
// opset 21. The attention pass fuses it again, like any other spelling.
#include <limits>

#include "samebits/onnx/lift.h"

namespace samebits {

namespace {

constexpr float kHiddenScore = -std::numeric_limits<float>::infinity();
constexpr int64_t kOpsetWithShortMasks = 24;

enum AttentionInput : uint8_t { kQuery, kKey, kValue, kMask, kPastKey, kPastValue, kKeyCounts };

void check_inputs(const GraphBuilder& graph, const SourceNode& node) {
  const auto require = [&](bool condition, const char* rule) {
    if (!condition) {
      throw ValueError("in ", node.label(), ", ", rule);
    }
  };
  const bool has_past = node.input(kPastKey) != kNoValue;
  require(has_past == (node.input(kPastValue) != kNoValue),
          "past_key and past_value must be given together");
  require(!has_past || node.input(kKeyCounts) == kNoValue,
          "nonpad_kv_seqlen cannot be combined with past_key");
  const int64_t stage = node.attributes.integer("qk_matmul_output_mode", 0);
  require(stage >= 0 && stage <= 3, "qk_matmul_output_mode must be from 0 to 3");
  for (const AttentionInput input : {kQuery, kKey, kValue}) {
    require(graph.rank(node.input(input)) == 3 || graph.rank(node.input(input)) == 4,
            "the query, key and value must be known to have 3 or 4 axes");
  }
}

ValueId swap_tokens_and_heads(GraphBuilder& graph, ValueId x) {
  return graph.emit("Transpose", {x}, {{"perm", Ints{0, 2, 1, 3}}});
}

ValueId split_heads(GraphBuilder& graph, const SourceNode& node, AttentionInput input) {
  const ValueId x = node.input(input);
  if (graph.rank(x) == 4) {
    return x;
  }
  const int64_t heads = node.attributes.integer(input == kQuery ? "q_num_heads" : "kv_num_heads");
  return swap_tokens_and_heads(graph,
                               graph.emit("Reshape", {x, graph.integers({0, 0, heads, -1})}));
}

ValueId with_past(GraphBuilder& graph, const SourceNode& node, AttentionInput input,
                  AttentionInput past) {
  const ValueId present = split_heads(graph, node, input);
  return node.input(past) == kNoValue
             ? present
             : graph.emit("Concat", {node.input(past), present}, {{"axis", int64_t{2}}});
}

// Gives each head of the query the head of x that its group shares.
ValueId repeat_heads(GraphBuilder& graph, ValueId x, ValueId query) {
  if (graph.rank(x) == 4 &&
      ((*graph[x].shape)[1] == 1 || (*graph[x].shape)[1] == (*graph[query].shape)[1])) {
    return x;
  }
  const ValueId heads = size_of_axis(graph, query, 1);
  const ValueId ones = graph.integers({1, 1});
  const ValueId group = graph.emit("Div", {heads, size_of_axis(graph, x, 1)});
  const ValueId repeated = graph.emit("Expand", {graph.emit("Unsqueeze", {x, graph.integers({2})}),
                                                 join_lists(graph, {group, ones})});
  return reshape_to(
      graph, repeated,
      {size_of_axis(graph, x, 0), heads, size_of_axis(graph, x, 2), size_of_axis(graph, x, 3)});
}

ValueId scale_of(GraphBuilder& graph, const SourceNode& node, ValueId query) {
  if (const auto* scale = node.attributes.find_as<float>("scale")) {
    return graph.scalar(*scale);
  }
  const ValueId size = cast_to(graph, size_of_axis(graph, query, 3), DType::kFloat32);
  return graph.emit("Reciprocal", {graph.emit("Sqrt", {size})});
}

ValueId soft_capped(GraphBuilder& graph, ValueId scores, float limit) {
  if (!(limit > 0)) {
    return scores;
  }
  const ValueId cap = graph.scalar(limit);
  return graph.emit("Mul", {graph.emit("Tanh", {graph.emit("Div", {scores, cap})}), cap});
}

ValueId additive(GraphBuilder& graph, ValueId mask) {
  return graph[mask].dtype == DType::kBool
             ? graph.emit("Where", {mask, graph.scalar(0), graph.scalar(kHiddenScore)})
             : mask;
}

// A mask that is shorter than the keys hides the rest of them.
ValueId given_mask(GraphBuilder& graph, const SourceNode& node, ValueId key) {
  const ValueId mask = additive(graph, node.input(kMask));
  if (node.opset < kOpsetWithShortMasks || graph.rank(mask) == 0 ||
      (graph.rank(mask) > 0 && graph.rank(key) == 4 &&
       graph[mask].shape->back() == (*graph[key].shape)[2])) {
    return mask;
  }
  const ValueId none = graph.integers({0});
  const ValueId missing =
      graph.emit("Sub", {size_of_axis(graph, key, 2), size_of_axis(graph, mask, -1)});
  const ValueId pads = join_lists(graph, {none, graph.emit("Max", {missing, none})});
  return graph.emit("Pad", {mask, pads, graph.scalar(kHiddenScore), graph.integers({-1})});
}

ValueId token_positions(GraphBuilder& graph, ValueId x) {
  const ValueId count = graph.emit("Squeeze", {size_of_axis(graph, x, 2)});
  return graph.emit("Range", {integer_scalar(graph, 0), count, integer_scalar(graph, 1)});
}

ValueId key_counts(GraphBuilder& graph, const SourceNode& node) {
  return graph.emit("Reshape", {node.input(kKeyCounts), graph.integers({-1, 1, 1, 1})});
}

// Where each query stands among the keys, as a column.
ValueId query_positions(GraphBuilder& graph, const SourceNode& node, ValueId query) {
  const ValueId own = graph.emit("Unsqueeze", {token_positions(graph, query), graph.integers({1})});
  if (node.input(kPastKey) != kNoValue) {
    return graph.emit("Add", {own, size_of_axis(graph, node.input(kPastKey), 2)});
  }
  if (node.input(kKeyCounts) != kNoValue) {
    return graph.emit(
        "Add", {own, graph.emit("Sub", {key_counts(graph, node), size_of_axis(graph, query, 2)})});
  }
  return own;
}

// The keys that causality, the window and the counts leave visible; kNoValue if that is all.
ValueId visible_keys(GraphBuilder& graph, const SourceNode& node, ValueId query, ValueId key) {
  ValueId visible = kNoValue;
  const auto require = [&](const char* comparison, ValueId bound) {
    const ValueId holds = graph.emit(comparison, {token_positions(graph, key), bound});
    visible = visible == kNoValue ? holds : graph.emit("And", {visible, holds});
  };
  const auto from_query = [&](int64_t distance) {
    return graph.emit("Add",
                      {query_positions(graph, node, query), integer_scalar(graph, distance)});
  };
  const int64_t left = node.attributes.integer("left_window_size", -1);
  const int64_t right = node.attributes.integer("is_causal", 0) != 0
                            ? 0
                            : node.attributes.integer("right_window_size", -1);
  if (left >= 0) {
    require("GreaterOrEqual", from_query(-std::min<int64_t>(left, INT32_MAX)));
  }
  if (right >= 0) {
    require("LessOrEqual", from_query(std::min<int64_t>(right, INT32_MAX)));
  }
  if (node.input(kKeyCounts) != kNoValue) {
    require("Less", key_counts(graph, node));
  }
  return visible;
}

}  // namespace

std::vector<ValueId> lift_attention(GraphBuilder& graph, const SourceNode& node) {
  check_inputs(graph, node);
  const ValueId query = split_heads(graph, node, kQuery);
  const ValueId key = with_past(graph, node, kKey, kPastKey);
  const ValueId value = with_past(graph, node, kValue, kPastValue);
  const ValueId columns =
      graph.emit("Transpose", {repeat_heads(graph, key, query)}, {{"perm", Ints{0, 1, 3, 2}}});
  const ValueId scores =
      graph.emit("Mul", {graph.emit("MatMul", {query, columns}), scale_of(graph, node, query)});
  const ValueId capped = soft_capped(graph, scores, node.attributes.real("softcap", 0));
  ValueId masked = capped;
  if (node.input(kMask) != kNoValue) {
    masked = graph.emit("Add", {masked, given_mask(graph, node, key)});
  }
  if (const ValueId visible = visible_keys(graph, node, query, key); visible != kNoValue) {
    masked = graph.emit("Add", {masked, additive(graph, visible)});
  }
  ValueId weights = graph.emit("Softmax", {masked});
  weights = graph.emit("Where", {graph.emit("IsNaN", {weights}), graph.scalar(0), weights});
  ValueId result = graph.emit("MatMul", {weights, repeat_heads(graph, value, query)});
  if (graph.rank(node.input(kQuery)) == 3) {
    result =
        graph.emit("Reshape", {swap_tokens_and_heads(graph, result), graph.integers({0, 0, -1})});
  }
  const std::array stages{scores, capped, masked, weights};
  return {result, key, value, stages[node.attributes.integer("qk_matmul_output_mode", 0)]};
}

}  // namespace samebits
