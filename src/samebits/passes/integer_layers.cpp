// Products and convolutions between dequantize and quantize nodes, as exact integer products.
#include <cmath>

#include "samebits/nodes/codes.h"
#include "samebits/nodes/convolution.h"
#include "samebits/passes/operands.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

using Input = ConvolutionInput;

// Tools multiply the two scales in float32 or in float64, so a bias's scale may be off by rounding.
constexpr float kSameUnit = 1e-6F;

// Replaces the layer's float input by the codes that it is dequantized from.
bool take_input_codes(Rewriter& graph, Node& layer) {
  std::vector<ValueId>& inputs = layer.inputs;
  if (const std::optional<Codes> codes = codes_of(graph, inputs[Input::kImages])) {
    inputs[Input::kImages] = codes->value;
    inputs[Input::kScale] = graph.scalar(codes->grid.scale);
    inputs[Input::kZeroPoint] = zero_point_of(graph, codes->grid);
    return true;
  }
  const Node* dequantize = graph.producer(inputs[Input::kImages], "DequantizeLinear");
  if (dequantize == nullptr || layer.op != "Convolution" ||
      graph[dequantize->input(0)].dtype != DType::kUInt8 || dequantize->input(2) == kNoValue ||
      dequantize->attributes.integer("axis", 1) != 0 || graph.rank(dequantize->input(1)) != 1 ||
      !graph.same_shape(dequantize->input(1), dequantize->input(2))) {
    return false;
  }
  inputs[Input::kImages] = dequantize->input(0);
  inputs[Input::kScale] = dequantize->input(1);
  inputs[Input::kZeroPoint] = dequantize->input(2);
  return true;
}

bool take_weight_codes(Rewriter& graph, Node& layer) {
  const Node* dequantize = graph.producer(layer.inputs[Input::kWeight], "DequantizeLinear");
  if (dequantize == nullptr || !is_fixed(graph, layer.inputs[Input::kWeight]) ||
      size_of(graph[dequantize->input(0)].dtype) != 1 ||
      graph[dequantize->input(0)].constant.count() == 0) {
    return false;
  }
  if (!has_scale_along(graph, *dequantize, layer.attributes.contains("transposed") ? 1 : 0)) {
    graph.report(kIntegerLayer, layer,
                 "its weight's scales are neither one nor one for each output");
    return false;
  }
  layer.inputs[Input::kWeight] = dequantize->input(0);
  layer.inputs[Input::kWeightScale] = dequantize->input(1);
  layer.inputs[Input::kWeightZeroPoint] = dequantize->input(2);
  return true;
}

// A file's int32 bias as it stands, if it is in the sums' units; else the bias as floats.
ValueId bias_for(Rewriter& graph, const Node& layer, ValueId bias) {
  const Node* dequantize = graph.producer(bias, "DequantizeLinear");
  if (dequantize == nullptr) {
    return bias;
  }
  const Tensor& codes = graph[dequantize->input(0)].constant;
  const Tensor& units = graph[dequantize->input(1)].constant;
  const Tensor& scales = graph[layer.inputs[Input::kWeightScale]].constant;
  const std::optional<float> input_scale = graph.scalar_of(layer.inputs[Input::kScale]);
  bool fits = input_scale && codes.dtype() == DType::kInt32;
  for (int64_t i = 0; fits && i < codes.count(); ++i) {
    const float unit = *input_scale * scales.data<float>()[i % scales.count()];
    const Tensor& zero_points =
        dequantize->input(2) == kNoValue ? Tensor() : graph[dequantize->input(2)].constant;
    fits = std::abs(units.data<float>()[i % units.count()] - unit) <= kSameUnit * std::abs(unit) &&
           (!zero_points || zero_points.integer_at(i % zero_points.count()) == 0);
  }
  return fits && units.rank() <= 1
             ? dequantize->input(0)
             : graph.compute(dequantize->op, dequantize->inputs, dequantize->attributes);
}

Node as_layer(const Node& product) {
  Node layer{
      "IntegerLinear", product.name, product.inputs, product.outputs, {{"transposed", int64_t{1}}}};
  layer.inputs.resize(Input::kCount, kNoValue);
  return layer;
}

bool is_open_integer_layer(const Rewriter& graph, const Node* layer) {
  return layer != nullptr && is_fused_convolution(*layer) && has_plain_float_result(*layer) &&
         graph[layer->input(0)].dtype == DType::kUInt8;
}

// Both operands are known only when the model runs, as in attention.
std::optional<ValueId> multiply_codes(Rewriter& graph, const Node& node) {
  const std::optional<Codes> a = codes_of(graph, node.input(0));
  const std::optional<Codes> b = a ? codes_of(graph, node.input(1)) : std::nullopt;
  if (!b) {
    return std::nullopt;
  }

  const ValueId sums =
      graph.emit("MatMulInteger",
                 {a->value, b->value, zero_point_of(graph, a->grid), zero_point_of(graph, b->grid)},
                 {{"must_fit", int64_t{1}}});
  return graph.emit("DequantizeLinear", {sums, graph.scalar(a->grid.scale * b->grid.scale)});
}

}  // namespace

std::optional<ValueId> make_integer_layer(Rewriter& graph, const Node& node) {
  const bool has_matrix =
      (node.op == "MatMul" || node.op == "MatMulInteger") && graph.rank(node.input(1)) == 2;
  if (has_matrix && node.op == "MatMulInteger") {
    std::optional<Node> layer = with_integer_operands(graph, node, "IntegerLinear");
    if (layer) {
      layer->attributes["transposed"] = int64_t{1};
    }
    return layer ? std::optional(graph.emit(*layer, 1).front()) : std::nullopt;
  }
  if (node.op == "MatMul" && !(has_matrix && is_fixed(graph, node.input(1)))) {
    return multiply_codes(graph, node);
  }
  if (node.op != "Convolution" && node.op != "MatMul") {
    return std::nullopt;
  }
  Node layer = has_matrix ? as_layer(node) : node;
  if (!take_input_codes(graph, layer) || !take_weight_codes(graph, layer)) {
    return std::nullopt;
  }
  layer.inputs[Input::kBias] = bias_for(graph, layer, layer.inputs[Input::kBias]);
  return graph.emit(layer, 1).front();
}

std::optional<ValueId> add_integer_bias(Rewriter& graph, const Node& node) {
  for (const auto& [result, bias] : either_order(node)) {
    const Node* found = node.op == "Add" ? graph.producer(result) : nullptr;
    if (!is_open_integer_layer(graph, found) || found->input(Input::kBias) != kNoValue ||
        !graph.is_used_once(result) || !is_fixed(graph, bias) || graph.rank(bias) < 1 ||
        graph.rank(bias) > graph.rank(result)) {
      continue;
    }
    const Dims& shape = *graph[bias].shape;
    if (shape.back() == product(shape) && shape.back() == graph[result].shape->back()) {
      Node layer = *found;
      layer.inputs[Input::kBias] = bias_for(graph, layer, bias);
      return graph.emit(layer, 1).front();
    }
  }
  return std::nullopt;
}

std::optional<ValueId> requantize_sums(Rewriter& graph, const Node& node) {
  const std::optional<QuantizedResult> result = quantized_result(graph, node);
  const Node* producer = result ? result->producer : nullptr;
  if (is_open_integer_layer(graph, producer) && graph.scalar_of(producer->input(Input::kScale))) {
    Node layer = *producer;
    layer.attributes["output_grid"] = as_attribute(result->grid);
    return graph.emit(layer, 1).front();
  }
  if (producer != nullptr && producer->op == "DequantizeLinear" &&
      graph.producer(producer->input(0), "MatMulInteger") != nullptr &&
      producer->input(2) == kNoValue) {
    if (const std::optional<float> unit = graph.scalar_of(producer->input(1))) {
      return graph.emit("Requantize", {producer->input(0)},
                        {{"unit", *unit}, {"output_grid", as_attribute(result->grid)}});
    }
  }
  return std::nullopt;
}

}  // namespace samebits
