// Brings quantize and dequantize nodes to where the integer rules look for them: activations
// become uint8, and what merely moves elements moves the codes.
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
    return node.op == "Transpose"
               ? transpose_codes(graph, node, *source)
               : std::nullopt;
  }
  const ValueId zero_point = graph.constant(
      Tensor::filled(DType::kUInt8, {}, static_cast<uint8_t>(codes->grid.zero_point)));
  Node moved = node;
  if (node.op == "Pad") {
    moved.inputs.resize(std::max<size_t>(node.inputs.size(), 3), kNoValue);
    moved.inputs[2] = zero_point;
  }
  return dequantize_like(
      graph, {source->op, source->name, {kNoValue, source->input(1), zero_point}, {}, {}},
      move(graph, moved, codes->value));
}

std::optional<ValueId> fold_dequantized_constant(Rewriter& graph, const Node& node) {
  const bool is_constant = node.op == "DequantizeLinear" &&
                           std::all_of(node.inputs.begin(), node.inputs.end(), [&](ValueId input) {
                             return input == kNoValue || graph[input].constant;
                           });
  return is_constant ? std::optional(graph.compute(node.op, node.inputs, node.attributes))
                     : std::nullopt;
}

}  // namespace samebits
