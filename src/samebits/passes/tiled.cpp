// Products and lookups whose weights are dequantized block by block.
#include "samebits/base/checked.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/operator.h"
#include "samebits/passes/operands.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// As a constant, if that takes at most `steps` nodes which folding left alone.
ValueId computed(Rewriter& graph, ValueId value, int steps) {
  const Node* node = graph.producer(value);
  if (node == nullptr || steps == 0 || node->outputs.size() != 1 ||
      operator_of(*node).prepare != nullptr) {
    return value;
  }
  std::vector<ValueId> inputs;
  for (const ValueId input : node->inputs) {
    if (input == kNoValue ||
        !graph[inputs.emplace_back(computed(graph, input, steps - 1))].constant) {
      return value;
    }
  }
  return graph.compute(node->op, inputs, node->attributes);
}

// A layer without its epilogue, if `value` is such a matrix of [rows, depth].
std::optional<LinearLayer> tiled_matrix(Rewriter& graph, ValueId value) {
  const Node* dequantize = graph.producer(value, "DequantizeLinear");
  if (dequantize == nullptr || graph.rank(value) != 2 || graph.rank(dequantize->input(1)) != 2 ||
      normalize_axis(dequantize->attributes.integer("axis", 1), 2) != 1) {
    return std::nullopt;
  }
  const Node* nibbles = graph.producer(dequantize->input(0), "Nibbles");
  LinearLayer layer{nibbles != nullptr ? nibbles->input(0) : dequantize->input(0),
                    dequantize->input(1)};
  const Tensor& codes = graph[layer.weight].constant;
  if (codes.count() <= 0 || size_of(codes.dtype()) != 1 || !graph[layer.scale].constant) {
    return std::nullopt;
  }
  const Shape shape = concrete(*graph[value].shape).value();
  layer.depth = shape[1];
  layer.block = dequantize->attributes.integer("block_size", 0);
  layer.zero_point = dequantize->input(2);
  if (layer.zero_point != kNoValue) {
    layer.zero_point = computed(graph, layer.zero_point, 2);
  }
  const bool fits =
      layer.block > 0 &&
      graph[layer.scale].constant.shape() == Shape{shape[0], ceil_div(layer.depth, layer.block)} &&
      (nibbles == nullptr || layer.depth % 2 == 0) &&
      (layer.zero_point == kNoValue ||
       (graph[layer.zero_point].constant && graph.same_shape(layer.zero_point, layer.scale)));
  return fits ? std::optional(layer) : std::nullopt;
}

}  // namespace

std::optional<ValueId> make_tiled_linear(Rewriter& graph, const Node& node) {
  const Node* rounded = node.op == "MatMul" ? graph.producer(node.input(0), "RoundTiles") : nullptr;
  const Node* transpose = rounded != nullptr ? graph.producer(node.input(1), "Transpose") : nullptr;
  const std::optional<LinearLayer> layer =
      transpose != nullptr ? tiled_matrix(graph, transpose->input(0)) : std::nullopt;
  if (!layer) {
    return std::nullopt;
  }
  const int64_t tile_size = std::min(graph[rounded->input(1)].constant.integer_at(0), layer->depth);
  if (layer->block < layer->depth && layer->block % tile_size != 0) {
    graph.report(kIntegerLayer, node, "a tile of its input spans several blocks of its weight");
    return std::nullopt;
  }
  return graph
      .emit(make_linear_node(node.name, {rounded->input(0), scaling_of(*rounded), tile_size},
                             {*layer}),
            1)
      .front();
}

std::optional<ValueId> make_tiled_embedding(Rewriter& graph, const Node& node) {
  const std::optional<LinearLayer> table =
      node.op == "Gather" ? tiled_matrix(graph, node.input(0)) : std::nullopt;
  if (!table || normalize_axis(node.attributes.integer("axis", 0), 2) != 0) {
    return std::nullopt;
  }
  return graph.emit("TiledEmbedding",
                    {table->weight, table->scale, node.input(1), table->zero_point},
                    {{"depth", table->depth}, {"block", table->block}});
}

}  // namespace samebits
