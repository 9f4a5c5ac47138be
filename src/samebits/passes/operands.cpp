#include "samebits/passes/operands.h"

#include <cmath>

#include "samebits/nodes/convolution.h"
#include "samebits/nodes/kinds.h"

namespace samebits {

namespace {

std::optional<CodeGrid> grid_in(const Rewriter& graph, const Node& node, DType codes) {
  if (!has_one_scale(graph, node) || size_of(codes) != 1) {
    return std::nullopt;
  }
  const float scale = graph.scalar_of(node.input(1)).value_or(0);
  const ValueId zero_point = node.input(2);
  if (!(scale >= kSmallestScale) || std::isinf(scale) ||
      (zero_point != kNoValue && !graph[zero_point].constant)) {
    return std::nullopt;
  }
  const int64_t zero = zero_point == kNoValue ? 0 : graph[zero_point].constant.integer_at(0);
  return CodeGrid{scale, static_cast<int32_t>(zero) + (codes == DType::kInt8 ? kCodeOffset : 0)};
}

}  // namespace

bool has_one_scale(const Rewriter& graph, const Node& node) {
  return (node.op == "QuantizeLinear" || node.op == "DequantizeLinear") &&
         graph.rank(node.input(1)) >= 0 && product(*graph[node.input(1)].shape) == 1;
}

bool has_scale_along(const Rewriter& graph, const Node& node, int axis) {
  const int rank = graph.rank(node.input(0));
  return has_one_scale(graph, node) ||
         (rank > 0 && node.attributes.integer("block_size", 0) == 0 &&
          normalize_axis(node.attributes.integer("axis", 1), rank) == axis);
}

std::optional<Codes> codes_of(Rewriter& graph, ValueId x) {
  const Node* node = graph.producer(x, "DequantizeLinear");
  const std::optional<CodeGrid> grid =
      node != nullptr ? grid_in(graph, *node, graph[node->input(0)].dtype) : std::nullopt;
  return grid ? std::optional(Codes{as_unsigned(graph, node->input(0)), *grid}) : std::nullopt;
}

std::optional<QuantizedResult> quantized_result(Rewriter& graph, const Node& node) {
  const bool is_unsigned =
      node.op == "QuantizeLinear" && graph[node.outputs[0]].dtype == DType::kUInt8;
  std::optional<CodeGrid> grid = is_unsigned ? grid_in(graph, node, DType::kUInt8) : std::nullopt;
  if (!grid) {
    return std::nullopt;
  }
  for (ValueId floats = node.input(0);;) {
    const Node* producer = graph.is_used_once(floats) ? graph.producer(floats) : nullptr;
    const std::optional<Clamp> clamp =
        producer != nullptr ? clamp_of(graph, *producer) : std::nullopt;
    if (!clamp) {
      return QuantizedResult{producer, floats, *grid};
    }
    grid = grid->after(clamp->bounds);
    floats = clamp->input;
  }
}

const Node* quantize_samples_of(Rewriter& graph, const Node& node) {
  const Node* quantize =
      node.op == "DequantizeLinear" ? graph.producer(node.input(0), "QuantizeSamples") : nullptr;
  const bool by_sample = quantize != nullptr && node.attributes.integer("axis", 1) == 0 &&
                         node.attributes.integer("block_size", 0) == 0;
  return by_sample && quantize->outputs == node.inputs && node.inputs.size() == 3 ? quantize
                                                                                  : nullptr;
}

bool is_fixed(Rewriter& graph, ValueId x) {
  const auto is_constant = [&](ValueId value) {
    return value == kNoValue || graph[value].is_fixed();
  };
  const Node* dequantize = graph.producer(x, "DequantizeLinear");
  return is_constant(x) ||
         (dequantize != nullptr &&
          std::all_of(dequantize->inputs.begin(), dequantize->inputs.end(), is_constant));
}

ValueId flipped(Rewriter& graph, ValueId codes) {
  if (graph[codes].constant) {
    return graph.compute("FlipSigns", {codes});
  }
  const Node* earlier = graph.producer(codes, "FlipSigns");
  return earlier != nullptr ? earlier->input(0) : graph.emit("FlipSigns", {codes});
}

ValueId as_unsigned(Rewriter& graph, ValueId codes) {
  return graph[codes].dtype == DType::kInt8 ? flipped(graph, codes) : codes;
}

std::optional<Node> with_integer_operands(Rewriter& graph, const Node& node, const char* op) {
  const ValueId x = node.input(0);
  const ValueId zero_point =
      node.input(2) != kNoValue ? node.input(2) : graph.constant(Tensor::zeros(graph[x].dtype, {}));
  if (graph[node.input(1)].constant.count() <= 0 || !is_fixed(graph, node.input(3)) ||
      graph.rank(zero_point) < 0 || product(*graph[zero_point].shape) != 1) {
    return std::nullopt;
  }
  Node layer = node;
  layer.op = op;
  layer.inputs = {as_unsigned(graph, x), node.input(1)};
  layer.inputs.resize(ConvolutionInput::kCount, kNoValue);
  layer.inputs[ConvolutionInput::kZeroPoint] = as_unsigned(graph, zero_point);
  layer.inputs[ConvolutionInput::kWeightZeroPoint] = node.input(3);
  layer.attributes["sums"] = int64_t{1};
  return layer;
}

}  // namespace samebits
