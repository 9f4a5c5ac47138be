// The fused operators that ONNX Runtime's optimizers save, written out in standard ones. The passes
// fuse those again, in their own way.
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/onnx/lift_formula.h"

namespace samebits::lifts {

namespace {

constexpr float kOptimizedEpsilon = 1e-12F;
constexpr float kDefaultMaskValue = -10000;
constexpr float kQuickGeluSlope = 1.702F;

Exprs standard(const Source& node, std::string op, Exprs inputs, Attributes attributes,
               size_t outputs = 1) {
  while (!inputs.back()) {
    inputs.pop_back();
  }
  return node.lift_as(std::move(op), inputs, std::move(attributes), outputs);
}

// The list has each sample's end, and may go on with each one's start.
Expr keys_in_bounds(const Source& node, Expr list, Expr batch, Expr keys) {
  const Expr two = node.constant(Ints{2});
  const Expr zeros = filled(emit("Sub", {batch * two, emit("Shape", {list})}), Tensor::of(Ints{0}));
  const Expr bounds = reshape_to(join_lists({list, zeros}), {two, batch, Ints{1, 1, 1}});
  const Expr positions = positions_up_to(keys);
  return emit("And", {emit("Less", {positions, row_of(bounds, 0)}),
                      emit("GreaterOrEqual", {positions, row_of(bounds, 1)})});
}

struct AttentionOperands {
  Expr query, key, value;  // [batch, tokens, heads * size]
  Expr mask, bias;
  Expr past_key, past_value;
};

Expr additive_mask(const Source& node, const AttentionOperands& operands) {
  const int rank = operands.mask.rank();
  node.require(rank >= 1 && rank <= 3, "the mask must be known to have 1, 2 or 3 axes");
  const Expr mask = cast_to(operands.mask, DType::kInt64);
  Expr visible;
  if (rank == 1) {
    Expr keys = size_of_axis(operands.key, 1);
    keys = operands.past_key ? keys + size_of_axis(operands.past_key, 2) : keys;
    visible = keys_in_bounds(node, mask, size_of_axis(operands.query, 0), keys);
  } else {
    visible = unsqueezed(emit("Greater", {mask, 0}), rank == 2 ? Ints{1, 2} : Ints{1});
  }
  return emit("Where",
              {visible, 0.0F, node.attributes.real("mask_filter_value", kDefaultMaskValue)});
}

// Returns the result, the keys and the values.
Exprs attend(const Source& node, const AttentionOperands& operands) {
  const auto& [query, key, value, mask, bias, past_key, past_value] = operands;
  const int64_t heads = node.attributes.integer("num_heads");
  Attributes attributes{{"q_num_heads", heads},
                        {"kv_num_heads", heads},
                        {"is_causal", node.attributes.integer("unidirectional", 0)}};
  if (const float scale = node.attributes.real("scale", 0); scale != 0) {
    attributes["scale"] = scale;
  }
  const Expr added = mask ? add_if_given(additive_mask(node, operands), bias) : bias;
  const Exprs results =
      standard(node, "Attention", {query, key, value, added, past_key, past_value}, attributes, 3);
  return {results[0], results[1], results[2]};
}

int64_t last_size(const Source& node, Expr x) {
  node.require(x.rank() > 0 && x->shape->back().is_constant(), "the hidden size must be known");
  return x->shape->back().value();
}

Exprs lift_packed_attention(const Source& node) {
  enum Input : uint8_t { kInput, kWeights, kBias, kMask, kPast, kAttentionBias, kPastLength };
  node.require(!node.flag("do_rotary") && !node[kPastLength],
               "do_rotary and past_sequence_length are not supported");
  const int64_t width = last_size(node, node[kWeights]);
  const Ints* given = node.attributes.find_as<Ints>("qkv_hidden_sizes");
  const Ints sizes = given != nullptr ? *given : Ints(3, width / 3);
  const auto fits = [&](int64_t size) { return size >= 0 && size <= width; };
  node.require(sizes.size() == 3 && std::ranges::all_of(sizes, fits) &&
                   sizes[0] + sizes[1] + sizes[2] == width,
               "the weights' columns must be those of the query, the key and the value");
  Exprs parts;
  int64_t first = 0;
  for (const int64_t size : sizes) {
    const Expr x = emit("MatMul", {node[kInput], sliced(node[kWeights], first, first + size, 1)});
    parts.push_back(node[kBias] ? x + sliced(node[kBias], first, first + size, 0) : x);
    first += size;
  }
  const Exprs results =
      attend(node, {parts[0], parts[1], parts[2], node[kMask], node[kAttentionBias],
                    row_of(node[kPast], 0), row_of(node[kPast], 1)});
  if (node.output_count == 1) {
    return {results[0]};
  }
  return {results[0], join_lists({unsqueezed(results[1], {0}), unsqueezed(results[2], {0})})};
}

Exprs lift_multi_head_attention(const Source& node) {
  enum Input : uint8_t { kQuery, kKey, kValue, kBias, kMask, kAttentionBias, kPastKey, kPastValue };
  node.require(node.inputs.size() <= kPastValue + 1, "a shared cache is not supported");
  Exprs parts;
  int64_t first = 0;
  for (const Expr x : {node[kQuery], node[kKey], node[kValue]}) {
    node.require(x.rank() == 3, "the query, key and value must be apart, and known to have 3 axes");
    const int64_t end = node[kBias] ? checked_add(first, last_size(node, x)) : 0;
    parts.push_back(node[kBias] ? x + sliced(node[kBias], first, end, 0) : x);
    first = end;
  }
  return attend(node, {parts[0], parts[1], parts[2], node[kMask], node[kAttentionBias],
                       node[kPastKey], node[kPastValue]});
}

Exprs layer_norm(const Source& node, const Exprs& inputs, size_t outputs) {
  const float epsilon = node.attributes.real("epsilon", kOptimizedEpsilon);
  return standard(node, "LayerNormalization", inputs, {{"epsilon", epsilon}}, outputs);
}

Exprs lift_embed_layer_norm(const Source& node) {
  enum Input : uint8_t { kIds, kSegments, kGain = 5, kBias, kMask, kPositions };
  enum Table : uint8_t { kWordTable = 2, kPositionTable, kSegmentTable };
  const Expr positions =
      node[kPositions] ? node[kPositions] : positions_up_to(size_of_axis(node[kIds], 1));
  const Expr words = emit("Gather", {node[kWordTable], node[kIds]});
  Expr sum = words + emit("Gather", {node[kPositionTable], positions});
  if (node[kSegments]) {
    sum = sum + emit("Gather", {node[kSegmentTable], node[kSegments]});
  }
  const Expr lengths = node[kMask]
                           ? emit("ReduceSum", {node[kMask], Ints{1}}, {{"keepdims", 0}})
                           : filled(size_of_axis(node[kIds], 0), Tensor::zeros(DType::kInt32, {1}));
  return {layer_norm(node, {sum, node[kGain], node[kBias]}, 1)[0], lengths, sum};
}

Exprs lift_skip_layer_norm(const Source& node) {
  enum Input : uint8_t { kInput, kSkip, kGain, kShift, kBias };
  const Expr sum = add_if_given(node[kInput], node[kBias]) + node[kSkip];
  Exprs results = layer_norm(node, {sum, node[kGain], node[kShift]}, 3);
  results.push_back(sum);
  return results;
}

Exprs lift_simplified_layer_norm(const Source& node) {
  return node.lift_as("RMSNormalization", {node[0], node[1]}, node.attributes);
}

Exprs lift_skip_simplified_layer_norm(const Source& node) {
  enum Input : uint8_t { kInput, kSkip, kGain, kBias };
  const Expr sum = add_if_given(node[kInput] + node[kSkip], node[kBias]);
  const float epsilon = node.attributes.real("epsilon", kOptimizedEpsilon);
  const Expr y = node.lift_as("RMSNormalization", {sum, node[kGain]}, {{"epsilon", epsilon}})[0];
  const Expr mean_square = emit("ReduceMean", {sum * sum, Ints{-1}});
  // This norm subtracts no mean, so the one that it reports is 0.
  const Expr mean = emit("ConstantOfShape", {emit("Shape", {mean_square})});
  return {y, mean, emit("Reciprocal", {emit("Sqrt", {mean_square + epsilon})}), sum};
}

Expr lift_biased_gelu(const Source& node) {
  const std::string form = node.op.ends_with("FastGelu") ? "tanh" : "none";
  return emit("Gelu", {add_if_given(node[0], node[1])}, {{"approximate", form}});
}

Exprs lift_quick_gelu(const Source& node) {
  return node.lift_as("Swish", {node[0]},
                      {{"alpha", node.attributes.real("alpha", kQuickGeluSlope)}});
}

// Gemm's lift takes operands of any rank.
Exprs lift_fused_matmul(const Source& node) {
  const auto operand = [&](Expr x, const std::string& side) {
    const bool moves_batch = node.flag("transBatch" + side);
    node.require(x.rank() >= 0 || !(moves_batch || node.flag("trans" + side)),
                 "a transposed operand's number of axes must be known");
    if (!moves_batch || x.rank() <= 2) {
      return x;
    }
    Ints order(x.rank());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
    return transposed(x, order);
  };
  return node.lift_as("Gemm", {operand(node[0], "A"), operand(node[1], "B")}, node.attributes);
}

Expr lift_with_activation(const Source& node) {
  const char* op = node.op.ends_with("Gemm") ? "Gemm" : "Conv";
  const Expr product = standard(node, op, {node[0], node[1], node[2]}, node.attributes)[0];
  Exprs inputs{add_if_given(product, node[3])};
  const std::string activation(node.attributes.text("activation", "Identity"));
  node.require(is_supported_operator(activation) && activation.find('.') == std::string::npos,
               "its activation is not an operator that samebits has");
  const auto* listed = node.attributes.find_as<std::vector<float>>("activation_params");
  const std::array<std::string, 3> names{"alpha", "beta", "gamma"};
  Attributes attributes;
  for (size_t index = 0; index < names.size(); ++index) {
    const float* value = listed != nullptr && index < listed->size()
                             ? &(*listed)[index]
                             : node.attributes.find_as<float>("activation_" + names[index]);
    if (value != nullptr && activation == "Clip") {
      inputs.push_back(node.constant(*value));
    } else if (value != nullptr) {
      attributes[names[index]] = *value;
    }
  }
  return node.lift_as(activation, inputs, attributes)[0];
}

}  // namespace

std::vector<Lift> optimized_lifts() {
  return {
      {"SimplifiedLayerNormalization", 2, lift_simplified_layer_norm},
      {"com.microsoft.Attention", 2, lift_packed_attention},
      {"com.microsoft.BiasGelu", 2, lift_biased_gelu},
      {"com.microsoft.EmbedLayerNormalization", 1, lift_embed_layer_norm},
      {"com.microsoft.FastGelu", 1, lift_biased_gelu},
      {"com.microsoft.FusedConv", 2, lift_with_activation},
      {"com.microsoft.FusedGemm", 2, lift_with_activation},
      {"com.microsoft.FusedMatMul", 2, lift_fused_matmul},
      {"com.microsoft.Gelu", 1, lift_biased_gelu},
      {"com.microsoft.GroupQueryAttention", 1, lift_group_query_attention},
      {"com.microsoft.MultiHeadAttention", 3, lift_multi_head_attention},
      {"com.microsoft.QuickGelu", 1, lift_quick_gelu},
      {"com.microsoft.RotaryEmbedding", 4, lift_optimized_rotary},
      {"com.microsoft.SkipLayerNormalization", 3, lift_skip_layer_norm},
      {"com.microsoft.SkipSimplifiedLayerNormalization", 3, lift_skip_simplified_layer_norm},
  };
}

}  // namespace samebits::lifts
