#include "samebits/onnx/lift_optimized.h"

#include "samebits/base/checked.h"
#include "samebits/onnx/model.h"

namespace samebits {

namespace {

constexpr float kOptimizedEpsilon = 1e-12F;
constexpr float kDefaultMaskValue = -10000;
constexpr float kQuickGeluSlope = 1.702F;

void require(const Node& node, bool condition, const char* rule) {
  if (!condition) {
    throw ValueError("in ", node.label(), ", ", rule);
  }
}

std::vector<ValueId> standard(GraphBuilder& graph, const Node& node, std::string op,
                              std::vector<ValueId> inputs, Attributes attributes,
                              size_t outputs = 1) {
  while (inputs.back() == kNoValue) {
    inputs.pop_back();
  }
  return lift(graph, {{std::move(op), node.name, std::move(inputs), {}, std::move(attributes)},
                      onnx::kNewestOpset,
                      outputs});
}

ValueId range_of(GraphBuilder& graph, ValueId x, int64_t first, int64_t end, int64_t axis) {
  return graph.emit("Slice",
                    {x, graph.integers({first}), graph.integers({end}), graph.integers({axis})});
}

ValueId positions_up_to(GraphBuilder& graph, ValueId size) {
  return graph.emit(
      "Range", {integer_scalar(graph, 0), graph.emit("Squeeze", {size}), integer_scalar(graph, 1)});
}

// A list has each sample's end, and may go on with each one's start.
ValueId keys_in_bounds(GraphBuilder& graph, ValueId list, ValueId batch, ValueId keys) {
  const ValueId two = graph.integers({2});
  const ValueId missing =
      graph.emit("Sub", {graph.emit("Mul", {batch, two}), graph.emit("Shape", {list})});
  const ValueId zeros = graph.emit("ConstantOfShape", {missing}, {{"value", Tensor::of(Ints{0})}});
  const ValueId bounds =
      reshape_to(graph, join_lists(graph, {list, zeros}), {two, batch, graph.integers({1, 1, 1})});
  const ValueId positions = positions_up_to(graph, keys);
  const auto bound = [&](int64_t index) {
    return graph.emit("Gather", {bounds, integer_scalar(graph, index)});
  };
  return graph.emit("And", {graph.emit("Less", {positions, bound(0)}),
                            graph.emit("GreaterOrEqual", {positions, bound(1)})});
}

struct AttentionOperands {
  ValueId query, key, value;  // [batch, tokens, heads * size]
  ValueId mask, bias;
  ValueId past_key, past_value;
};

ValueId additive_mask(GraphBuilder& graph, const SourceNode& node,
                      const AttentionOperands& operands) {
  const int rank = graph.rank(operands.mask);
  require(node, rank >= 1 && rank <= 3, "the mask must be known to have 1, 2 or 3 axes");
  const ValueId mask = cast_to(graph, operands.mask, DType::kInt64);
  ValueId visible = kNoValue;
  if (rank == 1) {
    ValueId keys = size_of_axis(graph, operands.key, 1);
    keys = operands.past_key == kNoValue
               ? keys
               : graph.emit("Add", {keys, size_of_axis(graph, operands.past_key, 2)});
    visible = keys_in_bounds(graph, mask, size_of_axis(graph, operands.query, 0), keys);
  } else {
    visible = graph.emit("Unsqueeze", {graph.emit("Greater", {mask, integer_scalar(graph, 0)}),
                                       graph.integers(rank == 2 ? Ints{1, 2} : Ints{1})});
  }
  const ValueId hidden = graph.scalar(node.attributes.real("mask_filter_value", kDefaultMaskValue));
  return graph.emit("Where", {visible, graph.scalar(0), hidden});
}

// Returns the result, the keys and the values.
std::vector<ValueId> attend(GraphBuilder& graph, const SourceNode& node,
                            const AttentionOperands& operands) {
  const Attributes& given = node.attributes;
  const int64_t heads = given.integer("num_heads");
  Attributes attributes{{"q_num_heads", heads},
                        {"kv_num_heads", heads},
                        {"is_causal", given.integer("unidirectional", 0)}};
  if (const float scale = given.real("scale", 0); scale != 0) {
    attributes["scale"] = scale;
  }
  const ValueId mask =
      operands.mask == kNoValue
          ? operands.bias
          : add_if_given(graph, additive_mask(graph, node, operands), operands.bias);
  std::vector<ValueId> results = standard(
      graph, node, "Attention",
      {operands.query, operands.key, operands.value, mask, operands.past_key, operands.past_value},
      attributes, 3);
  results.resize(3);
  return results;
}

ValueId biased_part(GraphBuilder& graph, ValueId x, ValueId bias, int64_t first, int64_t end) {
  return bias == kNoValue ? x : graph.emit("Add", {x, range_of(graph, bias, first, end, 0)});
}

int64_t last_size(const GraphBuilder& graph, const Node& node, ValueId x) {
  require(node, graph.rank(x) > 0 && graph[x].shape->back().is_constant(),
          "the hidden size must be known");
  return graph[x].shape->back().value();
}

Attributes epsilon_of(const Node& node) {
  return {{"epsilon", node.attributes.real("epsilon", kOptimizedEpsilon)}};
}

}  // namespace

std::vector<ValueId> lift_packed_attention(GraphBuilder& graph, const SourceNode& node) {
  enum Input : uint8_t { kInput, kWeights, kBias, kMask, kPast, kAttentionBias, kPastLength };
  require(node, node.attributes.integer("do_rotary", 0) == 0 && node.input(kPastLength) == kNoValue,
          "do_rotary and past_sequence_length are not supported");
  const int64_t width = last_size(graph, node, node.input(kWeights));
  const Ints* given = node.attributes.find_as<Ints>("qkv_hidden_sizes");
  const Ints sizes = given != nullptr ? *given : Ints(3, width / 3);
  require(node,
          sizes.size() == 3 &&
              std::all_of(sizes.begin(), sizes.end(),
                          [&](int64_t size) { return size >= 0 && size <= width; }) &&
              sizes[0] + sizes[1] + sizes[2] == width,
          "the weights' columns must be those of the query, the key and the value");
  std::vector<ValueId> parts;
  int64_t first = 0;
  for (const int64_t size : sizes) {
    const ValueId weights = range_of(graph, node.input(kWeights), first, first + size, 1);
    parts.push_back(biased_part(graph, graph.emit("MatMul", {node.input(kInput), weights}),
                                node.input(kBias), first, first + size));
    first += size;
  }
  const auto past = [&](int64_t index) {
    return node.input(kPast) == kNoValue
               ? kNoValue
               : graph.emit("Gather", {node.input(kPast), integer_scalar(graph, index)});
  };
  const std::vector<ValueId> results = attend(graph, node,
                                              {parts[0], parts[1], parts[2], node.input(kMask),
                                               node.input(kAttentionBias), past(0), past(1)});
  if (node.output_count == 1) {
    return {results[0]};
  }
  const auto stacked = [&](ValueId x) { return graph.emit("Unsqueeze", {x, graph.integers({0})}); };
  return {results[0], join_lists(graph, {stacked(results[1]), stacked(results[2])})};
}

std::vector<ValueId> lift_multi_head_attention(GraphBuilder& graph, const SourceNode& node) {
  enum Input : uint8_t {
    kQuery,
    kKey,
    kValue,
    kBias,
    kMask,
    kAttentionBias,
    kPastKey,
    kPastValue,
    kPastLength
  };
  require(node, node.inputs.size() <= kPastLength, "a shared cache is not supported");
  std::vector<ValueId> parts;
  int64_t first = 0;
  for (const Input input : {kQuery, kKey, kValue}) {
    const ValueId x = node.input(input);
    require(node, x != kNoValue && graph.rank(x) == 3,
            "the query, key and value must be apart, and known to have 3 axes");
    const int64_t size = node.input(kBias) == kNoValue ? 0 : last_size(graph, node, x);
    parts.push_back(biased_part(graph, x, node.input(kBias), first, checked_add(first, size)));
    first += size;
  }
  return attend(graph, node,
                {parts[0], parts[1], parts[2], node.input(kMask), node.input(kAttentionBias),
                 node.input(kPastKey), node.input(kPastValue)});
}

std::vector<ValueId> lift_embed_layer_norm(GraphBuilder& graph, const SourceNode& node) {
  enum Input : uint8_t {
    kIds,
    kSegments,
    kWordTable,
    kPositionTable,
    kSegmentTable,
    kGain,
    kBias,
    kMask,
    kPositions
  };
  const ValueId ids = node.input(kIds);
  const ValueId positions = node.input(kPositions) != kNoValue
                                ? node.input(kPositions)
                                : positions_up_to(graph, size_of_axis(graph, ids, 1));
  ValueId sum = graph.emit("Add", {graph.emit("Gather", {node.input(kWordTable), ids}),
                                   graph.emit("Gather", {node.input(kPositionTable), positions})});
  if (node.input(kSegments) != kNoValue) {
    sum = graph.emit(
        "Add", {sum, graph.emit("Gather", {node.input(kSegmentTable), node.input(kSegments)})});
  }
  const ValueId lengths = node.input(kMask) == kNoValue
                              ? graph.emit("ConstantOfShape", {size_of_axis(graph, ids, 0)},
                                           {{"value", Tensor::zeros(DType::kInt32, {1})}})
                              : graph.emit("ReduceSum", {node.input(kMask), graph.integers({1})},
                                           {{"keepdims", int64_t{0}}});
  return {standard(graph, node, "LayerNormalization", {sum, node.input(kGain), node.input(kBias)},
                   epsilon_of(node))[0],
          lengths, sum};
}

std::vector<ValueId> lift_skip_layer_norm(GraphBuilder& graph, const SourceNode& node) {
  enum Input : uint8_t { kInput, kSkip, kGain, kShift, kBias };
  const ValueId sum = graph.emit(
      "Add", {add_if_given(graph, node.input(kInput), node.input(kBias)), node.input(kSkip)});
  std::vector<ValueId> results =
      standard(graph, node, "LayerNormalization", {sum, node.input(kGain), node.input(kShift)},
               epsilon_of(node), 3);
  results.push_back(sum);
  return results;
}

ValueId lift_biased_gelu(GraphBuilder& graph, const SourceNode& node) {
  const std::string form = node.op.ends_with("FastGelu") ? "tanh" : "none";
  return graph.emit("Gelu", {add_if_given(graph, node.input(0), node.input(1))},
                    {{"approximate", form}});
}

ValueId lift_quick_gelu(GraphBuilder& graph, const SourceNode& node) {
  return standard(graph, node, "Swish", {node.input(0)},
                  {{"alpha", node.attributes.real("alpha", kQuickGeluSlope)}})[0];
}

// Gemm's lift takes operands of any rank.
ValueId lift_fused_matmul(GraphBuilder& graph, const SourceNode& node) {
  std::vector<ValueId> operands;
  for (const std::string side : {"A", "B"}) {
    ValueId x = node.input(operands.size());
    const int rank = graph.rank(x);
    const bool moves_batch = node.attributes.integer("transBatch" + side, 0) != 0;
    require(node, rank >= 0 || !(moves_batch || node.attributes.integer("trans" + side, 0) != 0),
            "a transposed operand's number of axes must be known");
    if (moves_batch && rank > 2) {
      Ints order(rank);
      std::generate(order.begin(), order.end(), [axis = 0]() mutable { return axis++; });
      std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
      x = graph.emit("Transpose", {x}, {{"perm", order}});
    }
    operands.push_back(x);
  }
  return standard(graph, node, "Gemm", operands, node.attributes)[0];
}

ValueId lift_with_activation(GraphBuilder& graph, const SourceNode& node) {
  const bool is_gemm = node.op.ends_with("Gemm");
  const ValueId product =
      standard(graph, node, is_gemm ? "Gemm" : "Conv",
               {node.input(0), node.input(1), node.input(2)}, node.attributes)[0];
  std::vector<ValueId> inputs{add_if_given(graph, product, node.input(3))};
  const std::string activation(node.attributes.text("activation", "Identity"));
  require(node, is_supported_operator(activation) && activation.find('.') == std::string::npos,
          "its activation is not an operator that samebits has");
  const auto* listed = node.attributes.find_as<std::vector<float>>("activation_params");
  const std::array<std::string, 3> names{"alpha", "beta", "gamma"};
  Attributes attributes;
  for (size_t index = 0; index < names.size(); ++index) {
    const float* value = listed != nullptr && index < listed->size()
                             ? &(*listed)[index]
                             : node.attributes.find_as<float>("activation_" + names[index]);
    if (value != nullptr && activation == "Clip") {
      inputs.push_back(graph.scalar(*value));
    } else if (value != nullptr) {
      attributes[names[index]] = *value;
    }
  }
  return standard(graph, node, activation, inputs, attributes)[0];
}

}  // namespace samebits
