// ONNX's Attention operator (opset 23) written out, so that a quantized file can say it in
// opset 21. The attention pass fuses it again, like any other spelling.
#include <cmath>
#include <limits>

#include "samebits/io/lift.h"
#include "samebits/nodes/onnx_dtype.h"

namespace samebits {

namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
constexpr size_t kMaskInput = 3;

void check_supported(const GraphBuilder& graph, const SourceNode& node) {
  const Attributes& attributes = node.attributes;
  const auto refuse_if = [&](bool condition, const char* feature) {
    if (condition) {
      throw ValueError("in ", node.label(), ", ", feature, " is not supported");
    }
  };
  refuse_if(node.inputs.size() > kMaskInput + 1, "a key-value cache");
  refuse_if(attributes.real("softcap", 0) != 0, "softcap");
  refuse_if(attributes.integer("left_window_size", -1) >= 0 ||
                attributes.integer("right_window_size", -1) >= 0,
            "a sliding window");
  for (size_t index = 0; index < kMaskInput; ++index) {
    refuse_if(graph.rank(node.input(index)) != 3 && graph.rank(node.input(index)) != 4,
              "an input whose rank is not known to be 3 or 4");
  }
}

ValueId swap_tokens_and_heads(GraphBuilder& graph, ValueId x) {
  return graph.emit("Transpose", {x}, {{"perm", Ints{0, 2, 1, 3}}});
}

ValueId split_heads(GraphBuilder& graph, const SourceNode& node, size_t index) {
  const ValueId x = node.input(index);
  if (graph.rank(x) == 4) {
    return x;
  }
  const int64_t heads = node.attributes.integer(index == 0 ? "q_num_heads" : "kv_num_heads");
  return swap_tokens_and_heads(graph,
                               graph.emit("Reshape", {x, graph.integers({0, 0, heads, -1})}));
}

ValueId size_of_axis(GraphBuilder& graph, ValueId x, int64_t axis) {
  return graph.emit("Shape", {x}, {{"start", axis}, {"end", axis + 1}});
}

ValueId scale_of(GraphBuilder& graph, const SourceNode& node, ValueId query) {
  if (const auto* scale = node.attributes.find_as<float>("scale")) {
    return graph.scalar(*scale);
  }
  const ValueId size =
      graph.emit("Cast", {size_of_axis(graph, query, 3)}, {{"to", onnx_code(DType::kFloat32)}});
  return graph.emit("Reciprocal", {graph.emit("Sqrt", {size})});
}

}  // namespace

ValueId lift_attention(GraphBuilder& graph, const SourceNode& node) {
  check_supported(graph, node);
  const ValueId query = split_heads(graph, node, 0);
  const ValueId key = split_heads(graph, node, 1);
  const ValueId value = split_heads(graph, node, 2);
  const Dim& key_heads = (*graph[key].shape)[1];
  if (key_heads.is_constant() && key_heads != 1 && key_heads != (*graph[query].shape)[1]) {
    throw ValueError("in ", node.label(), ", grouped queries are not supported");
  }
  ValueId scores =
      graph.emit("MatMul", {query, graph.emit("Transpose", {key}, {{"perm", Ints{0, 1, 3, 2}}})});
  scores = graph.emit("Mul", {scores, scale_of(graph, node, query)});
  if (ValueId mask = node.input(kMaskInput); mask != kNoValue) {
    if (graph[mask].dtype == DType::kBool) {
      mask = graph.emit("Where", {mask, graph.scalar(0), graph.scalar(kHidden)});
    }
    scores = graph.emit("Add", {scores, mask});
  }
  if (node.attributes.integer("is_causal", 0) != 0) {
    const ValueId shape =
        graph.emit("Concat", {size_of_axis(graph, query, 2), size_of_axis(graph, key, 2)},
                   {{"axis", int64_t{0}}});
    const ValueId hidden =
        graph.emit("ConstantOfShape", {shape}, {{"value", Tensor::of(std::vector{kHidden})}});
    scores = graph.emit(
        "Add", {scores, graph.emit("Trilu", {hidden, graph.constant(Tensor::filled(
                                                         DType::kInt64, {}, int64_t{1}))})});
  }
  ValueId weights = graph.emit("Softmax", {scores});
  weights = graph.emit("Where", {graph.emit("IsNaN", {weights}), graph.scalar(0), weights});
  const ValueId result = graph.emit("MatMul", {weights, value});
  if (graph.rank(node.input(0)) == 4) {
    return result;
  }
  return graph.emit("Reshape", {swap_tokens_and_heads(graph, result), graph.integers({0, 0, -1})});
}

}  // namespace samebits
