// Brings quantize and dequantize nodes to where the integer rules look for them: activations
// become uint8, and what merely moves elements moves the codes.
#include "samebits/nodes/codes.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/layout.h"
#include "samebits/passes/operands.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// With the moved codes in place of the node's first input.
ValueId move(Rewriter& graph, Node node, ValueId codes) {
  node.inputs[0] = codes;
  const bool is_constant = std::all_of(node.inputs.begin(), node.inputs.end(), [&](ValueId input) {
    return input == kNoValue || graph[input].constant;
  });
  return is_constant && node.op != "Pad" && node.op != "Resize"
             ? graph.compute(node.op, node.inputs, node.attributes)
             : graph.emit(node, 1).front();
}

ValueId dequantize_like(Rewriter& graph, Node dequantize, ValueId codes) {
  dequantize.inputs[0] = codes;
  return graph.emit(dequantize, 1).front();
}

std::optional<ValueId> transpose_codes(Rewriter& graph, const Node& transpose, Node dequantize) {
  if (has_one_scale(graph, dequantize)) {
    return dequantize_like(graph, dequantize, move(graph, transpose, dequantize.input(0)));
  }
  const int rank = graph.rank(transpose.input(0));
  if (rank < 0 || graph.rank(dequantize.input(1)) != 1 ||
      dequantize.attributes.integer("block_size", 0) != 0) {
    return std::nullopt;
  }
  const int64_t axis = dequantize.attributes.integer("axis", 1);
  const Shape order = transpose_order(transpose, rank);
  dequantize.attributes["axis"] =
      std::find(order.begin(), order.end(), normalize_axis(axis, rank)) - order.begin();
  return dequantize_like(graph, dequantize, move(graph, transpose, dequantize.input(0)));
}

}  // namespace

std::optional<ValueId> quantize_to_unsigned(Rewriter& graph, const Node& node) {
  if (node.op == "FlipSigns" && graph.producer(node.input(0), "FlipSigns") != nullptr) {
    return flipped(graph, node.input(0));
  }
  if (node.op != "QuantizeLinear" || graph[node.outputs[0]].dtype != DType::kInt8 ||
      !has_one_scale(graph, node)) {
    return std::nullopt;
  }
  const ValueId zero_point =
      node.input(2) != kNoValue ? node.input(2) : graph.constant(Tensor::zeros(DType::kInt8, {}));
  return flipped(graph, graph.emit("QuantizeLinear",
                                   {node.input(0), node.input(1), flipped(graph, zero_point)}));
}

std::optional<ValueId> quantize_before_moving(Rewriter& graph, const Node& node) {
  const Node* mover = node.op == "QuantizeLinear" ? graph.producer(node.input(0)) : nullptr;
  if (mover == nullptr || !has_one_scale(graph, node) || !graph.is_used_once(node.input(0)) ||
      (mover->op != "Transpose" && operator_of(*mover).run != nullptr)) {
    return std::nullopt;
  }
  Node quantize = node;
  quantize.inputs[0] = mover->input(0);
  return move(graph, *mover, graph.emit(quantize, 1).front());
}

std::optional<ValueId> join_equal_codes(Rewriter& graph, const Node& node) {
  const std::optional<Codes> first =
      node.op == "Concat" ? codes_of(graph, node.input(0)) : std::nullopt;
  if (!first) {
    return std::nullopt;
  }
  Node joined = node;
  for (ValueId& part : joined.inputs) {
    const std::optional<Codes> codes = codes_of(graph, part);
    if (!codes || codes->grid.scale != first->grid.scale ||
        codes->grid.zero_point != first->grid.zero_point) {
      return std::nullopt;
    }
    part = codes->value;
  }
  return graph.emit("DequantizeLinear",
                    {graph.emit(joined, 1).front(), graph.scalar(first->grid.scale),
                     zero_point_of(graph, first->grid)});
}

// A depthwise filter reads one channel, so that channel's scale can be the filter's.
std::optional<ValueId> move_channel_scales_to_filters(Rewriter& graph, const Node& node) {
  const Node* input =
      node.op == "Conv" ? graph.producer(node.input(0), "DequantizeLinear") : nullptr;
  const Node* quantize =
      input != nullptr ? graph.producer(input->input(0), "QuantizeLinear") : nullptr;
  const Node* filters =
      quantize != nullptr ? graph.producer(node.input(1), "DequantizeLinear") : nullptr;
  const auto same = [&](size_t index) {
    return input->input(index) != kNoValue && quantize->input(index) != kNoValue &&
           graph[input->input(index)].constant &&
           graph[input->input(index)].constant.same_bytes(graph[quantize->input(index)].constant);
  };
  if (filters == nullptr || !is_fixed(graph, node.input(1)) ||
      !has_scale_along(graph, *filters, 0) || has_one_scale(graph, *input) ||
      !has_scale_along(graph, *input, 1) || !has_scale_along(graph, *quantize, 1) || !same(1) ||
      !same(2)) {
    return std::nullopt;
  }
  const Shape& shape = graph[filters->input(0)].constant.shape();
  const Tensor& zeros = graph[input->input(2)].constant;
  if (graph[input->input(1)].constant.count() != shape[0] || shape[1] != 1 || !zeros ||
      size_of(zeros.dtype()) != 1 ||
      std::count(zeros.data(), zeros.data() + zeros.count(), *zeros.data()) != zeros.count()) {
    return std::nullopt;
  }
  Ints by_channel(shape.rank() - 1, 1);
  by_channel[0] = -1;
  const ValueId scaled =
      graph.emit("Div", {quantize->input(0),
                         graph.compute("Reshape", {input->input(1), graph.integers(by_channel)})});
  const ValueId one = graph.scalar(1);
  const ValueId zero_point = graph.constant(Tensor::copy_of(zeros.dtype(), {}, zeros.data()));
  Node weights = *filters;
  weights.inputs[1] = graph.compute("Mul", {input->input(1), filters->input(1)});
  weights.attributes["axis"] = int64_t{0};
  Node layer = node;
  layer.inputs[0] =
      graph.emit("DequantizeLinear",
                 {graph.emit("QuantizeLinear", {scaled, one, zero_point}), one, zero_point});
  layer.inputs[1] = graph.emit(weights, 1).front();
  return graph.emit(layer, 1).front();
}

std::optional<ValueId> move_codes(Rewriter& graph, const Node& node) {
  const Node* source = graph.producer(node.input(0));
  if (source == nullptr || (source->op != "DequantizeLinear" && source->op != "FlipSigns")) {
    return std::nullopt;
  }
  if (node.op == "Shape") {
    return graph.emit(node.op, {source->input(0)}, node.attributes);
  }
  if (!only_moves_elements(graph, node)) {
    return std::nullopt;
  }
  if (source->op == "FlipSigns") {
    return node.op == "Pad" ? std::nullopt
                            : std::optional(flipped(graph, move(graph, node, source->input(0))));
  }
  const std::optional<Codes> codes = codes_of(graph, node.input(0));
  if (!codes) {
    return node.op == "Transpose" ? transpose_codes(graph, node, *source) : std::nullopt;
  }
  const ValueId zero_point = zero_point_of(graph, codes->grid);
  Node moved = node;
  if (node.op == "Pad") {
    moved.inputs.resize(std::max<size_t>(node.inputs.size(), 3), kNoValue);
    moved.inputs[2] = zero_point;
  }
  return dequantize_like(
      graph, {source->op, source->name, {kNoValue, source->input(1), zero_point}, {}, {}},
      move(graph, moved, codes->value));
}

}  // namespace samebits
