// What can go into a convolution: a scale and a shift for each channel into its weights, and the
// element-wise steps that follow it into its epilogue.
#include "samebits/nodes/convolution.h"

#include "samebits/nodes/kinds.h"
#include "samebits/nodes/unary.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

using Input = ConvolutionInput;

// Whether `value` is a float32 constant with one element, or one for each channel of `images`.
bool is_by_channel(const Rewriter& graph, ValueId value, ValueId images) {
  const Tensor& constant = graph[value].constant;
  const int rank = graph.rank(images);
  if (!constant || constant.dtype() != DType::kFloat32 || constant.rank() > rank) {
    return false;
  }
  const int axis = constant.rank() - (rank - 1);
  return constant.count() == 1 || (axis >= 0 && constant.shape()[axis] == constant.count() &&
                                   (*graph[images].shape)[1] == constant.count());
}

bool has_constant_parameters(const Rewriter& graph, const Node& layer) {
  return graph[layer.input(1)].is_fixed() &&
         (layer.input(2) == kNoValue || graph[layer.input(2)].constant);
}

ValueId scaled_weight(Rewriter& graph, const Node& layer, ValueId gains) {
  const ValueId weight = layer.input(1);
  const Shape shape = concrete(*graph[weight].shape).value();
  const int64_t groups = layer.attributes.integer("group", 1);
  const bool transposed = layer.op == "ConvTranspose";
  const Ints by_output =
      transposed ? Ints{groups, shape[0] / groups, shape[1], -1} : Ints{shape[0], -1};
  const Ints gain_shape = transposed ? Ints{groups, 1, -1, 1} : Ints{-1, 1};
  const ValueId product =
      graph.compute("Mul", {graph.compute("Reshape", {weight, graph.integers(by_output)}),
                            graph.compute("Reshape", {gains, graph.integers(gain_shape)})});
  return graph.constant(graph[product].constant.reshaped(shape), graph[weight].name);
}

// Adds `node` to the end of `layer`, if the epilogue's order leaves a place for it.
bool append_step(Rewriter& graph, const Node& node, ValueId result, ValueId other, Node& layer) {
  Attributes& attributes = layer.attributes;
  if (const std::optional<Clamp> clamp = clamp_of(graph, node); clamp && clamp->input == result) {
    const auto limited = [&](float bound) {
      return std::min(std::max(bound, clamp->bounds.low), clamp->bounds.high);
    };
    attributes["low"] = limited(attributes.real("low", Bounds().low));
    attributes["high"] = limited(attributes.real("high", Bounds().high));
    return true;
  }
  if (attributes.contains("low") || layer.inputs[Input::kResidual] != kNoValue) {
    return false;
  }
  if (const std::optional<Unary> function = unary_function_of(node)) {
    return attributes.emplace("activation", static_cast<int64_t>(*function)).second;
  }
  layer.inputs[Input::kResidual] = other;
  return node.op == "Add" && graph.same_shape(result, other);
}

}  // namespace

std::optional<ValueId> fold_into_weights(Rewriter& graph, const Node& node) {
  if (node.op != "Mul" && node.op != "Add") {
    return std::nullopt;
  }
  for (const auto& [result, other] : either_order(node)) {
    const Node* found = graph.producer(result);
    if (found == nullptr || (found->op != "Conv" && found->op != "ConvTranspose") ||
        !graph.is_used_once(result) || !has_constant_parameters(graph, *found) ||
        !is_by_channel(graph, other, result) || product(*graph[found->input(1)].shape) == 0) {
      continue;
    }
    Node layer = *found;
    layer.inputs.resize(3, kNoValue);
    const ValueId channels = graph.integers({(*graph[result].shape)[1].value()});
    const ValueId list = graph.compute(
        "Expand", {graph.compute("Reshape", {other, graph.integers({-1})}), channels});
    if (layer.inputs[2] != kNoValue) {
      layer.inputs[2] = graph.compute(node.op, {layer.inputs[2], list});
    } else if (node.op == "Add") {
      layer.inputs[2] = list;
    }
    if (node.op == "Mul") {
      layer.inputs[1] = scaled_weight(graph, layer, list);
    }
    return graph.emit(layer, 1).front();
  }
  return std::nullopt;
}

std::optional<ValueId> extend_convolution(Rewriter& graph, const Node& node) {
  if (!operator_of(node).is_elementwise) {
    return std::nullopt;
  }
  for (const auto& [result, other] : either_order(node)) {
    const Node* found = graph.producer(result);
    if (found == nullptr || !is_fused_convolution(*found) ||
        graph[result].dtype != DType::kFloat32 || !graph.is_used_once(result)) {
      continue;
    }
    if (Node layer = *found; append_step(graph, node, result, other, layer)) {
      return graph.emit(layer, 1).front();
    }
  }
  return std::nullopt;
}

std::optional<ValueId> fuse_silu(Rewriter& graph, const Node& node) {
  for (const auto& [x, gate] : either_order(node)) {
    const Node* sigmoid = node.op == "Mul" ? graph.producer(gate, "Sigmoid") : nullptr;
    if (sigmoid != nullptr && sigmoid->input(0) == x) {
      return graph.emit("Silu", {x});
    }
  }
  return std::nullopt;
}

// A mean over every axis of an image but the batch and the channels.
std::optional<ValueId> recognize_global_pool(Rewriter& graph, const Node& node) {
  constexpr int kImageRank = 4;
  if (node.op != "ReduceMean" || node.input(1) == kNoValue ||
      graph.rank(node.input(0)) != kImageRank || graph[node.input(0)].dtype != DType::kFloat32) {
    return std::nullopt;
  }
  const Tensor& axes = graph[node.input(1)].constant;
  if (axes.count() != 2 || normalize_axis(axes.integer_at(0), kImageRank) < 2 ||
      normalize_axis(axes.integer_at(1), kImageRank) < 2) {
    return std::nullopt;
  }
  const ValueId pooled = graph.emit("GlobalAveragePool", {node.input(0)});
  return node.attributes.integer("keepdims", 1) != 0 ? pooled : graph.emit("Flatten", {pooled});
}

}  // namespace samebits
