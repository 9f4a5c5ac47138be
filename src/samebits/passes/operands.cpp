#include "samebits/passes/operands.h"

#include <cmath>

#include "samebits/nodes/convolution.h"

namespace samebits {

namespace {

// The grid of a QuantizeLinear or a DequantizeLinear, as if its codes were unsigned.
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

// What a QuantizeLinear reads through the clamps that only it uses, and its grid with their bounds.
std::pair<ValueId, CodeGrid> before_clamps(Rewriter& graph, ValueId floats, const CodeGrid& grid) {
  const Node* producer = graph.is_used_once(floats) ? graph.producer(floats) : nullptr;
  const std::optional<Clamp> clamp =
      producer != nullptr ? clamp_of(graph, *producer) : std::nullopt;
  return clamp ? before_clamps(graph, clamp->input, grid.after(clamp->bounds))
               : std::pair(floats, grid);
}

}  // namespace

bool has_one_element(const Rewriter& graph, ValueId x) {
  return graph.rank(x) >= 0 && product(*graph[x].shape) == 1;
}

bool has_one_scale(const Rewriter& graph, const Node& node) {
  return (node.op == "QuantizeLinear" || node.op == "DequantizeLinear") &&
         has_one_element(graph, node.input(1));
}

bool has_scale_along(const Rewriter& graph, const Node& node, int axis) {
  const int rank = graph.rank(node.input(0));
  return has_one_scale(graph, node) ||
         (rank > 0 && node.attributes.integer("block_size", 0) == 0 &&
          normalize_axis(node.attributes.integer("axis", 1), rank) == axis);
}

bool is_dequantized(Rewriter& graph, ValueId x) {
  const Node* node = graph.producer(x, "DequantizeLinear");
  return node != nullptr && grid_in(graph, *node, graph[node->input(0)].dtype);
}

Codes codes_of(Rewriter& graph, ValueId x) {
  const Node& node = *graph.producer(x);
  return {as_unsigned(graph, node.input(0)),
          grid_in(graph, node, graph[node.input(0)].dtype).value()};
}

Pattern quantized(const Pattern& floats) {
  const Pattern quantize = op("QuantizeLinear").dtype(DType::kUInt8);
  return quantize.where([=](Rewriter& graph, ValueId codes, Match& m) {
    const Node& node = *graph.producer(codes);
    const std::optional<CodeGrid> grid = grid_in(graph, node, DType::kUInt8);
    return grid && m.fits(before_clamps(graph, node.input(0), *grid).first, floats);
  });
}

CodeGrid output_grid(Rewriter& graph, const Match& m) {
  return before_clamps(graph, m.root().input(0), *grid_in(graph, m.root(), DType::kUInt8)).second;
}

bool is_fixed(Rewriter& graph, const ValueId x) {
  const Node* dequantize = graph.producer(x, "DequantizeLinear");
  return graph.are_fixed(dequantize != nullptr ? std::span(dequantize->inputs) : std::span(&x, 1));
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

Pattern integer_product(const char* name, const Pattern& weight) {
  const auto has_codes = [](Rewriter& graph, ValueId x) { return graph[x].constant.count() > 0; };
  return op(name, {any(), weight.where(has_codes), absent() | any().where(has_one_element),
                   absent() | any().where(is_fixed)});
}

Node with_integer_operands(Rewriter& graph, const Node& node, const char* fused) {
  const ValueId x = node.input(0);
  const ValueId zero_point =
      node.input(2) != kNoValue ? node.input(2) : graph.constant(Tensor::zeros(graph[x].dtype, {}));
  Node layer = node;
  layer.op = fused;
  layer.inputs = {as_unsigned(graph, x), node.input(1)};
  layer.inputs.resize(ConvolutionInput::kCount, kNoValue);
  layer.inputs[ConvolutionInput::kZeroPoint] = as_unsigned(graph, zero_point);
  layer.inputs[ConvolutionInput::kWeightZeroPoint] = node.input(3);
  layer.attributes["sums"] = int64_t{1};
  return layer;
}

}  // namespace samebits
