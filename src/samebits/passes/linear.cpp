// A product with a constant matrix, with the bias, activation and residual that follow it. The
// epilogue rounds as the separate nodes would, so joining them changes no bit.
#include "samebits/nodes/linear.h"

#include "samebits/nodes/unary.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// Adds `node` to the end of `layer`, if the epilogue's order leaves a place for it.
bool append_step(Rewriter& graph, const Node& node, ValueId result, ValueId other,
                 LinearLayer& layer) {
  if (layer.residual != kNoValue) {
    return false;
  }
  if (const std::optional<Unary> function = unary_function_of(node)) {
    return std::exchange(layer.activation, *function) == Unary::kIdentity;
  }
  if (layer.bias == kNoValue && layer.activation == Unary::kIdentity &&
      graph.is_vector_for(other, result)) {
    layer.bias = other;
    return true;
  }
  layer.residual = other;
  return graph.same_shape(result, other);
}

// An input that is rounded in tiles meets a weight in tiles as integers, if the tiles line up.
LinearInput input_for(Rewriter& graph, const Node& product, const Value& matrix) {
  const Node* rounded = graph.producer(product.input(0), "RoundTiles");
  if (rounded == nullptr || !matrix.is_transposed || !matrix.weight->granularity().tile_size) {
    return {product.input(0)};
  }
  const int64_t depth = matrix.weight->shape()[1];
  const int64_t block = *matrix.weight->granularity().tile_size;
  const int64_t tile_size = std::min(graph[rounded->input(1)].constant.integer_at(0), depth);
  if (block < depth && block % tile_size != 0) {
    graph.report(kIntegerLayer, product, "a tile of its input spans several blocks of its weight");
    return {product.input(0)};
  }
  return {rounded->input(0), InputTiles{tile_size, scaling_of(*rounded)}};
}

}  // namespace

// A gain for each output, such as a layer scale, would keep the residual out of the epilogue.
std::optional<ValueId> fold_gain_into_matrix(Rewriter& graph, const Node& node) {
  for (const auto& [result, gain] : either_order(node)) {
    if (node.op != "Mul" || !graph.is_vector_for(gain, result) || !graph.is_used_once(result)) {
      continue;
    }
    ValueId unbiased = result;
    ValueId bias = kNoValue;
    if (const Node* sum = graph.producer(result, "Add")) {
      std::tie(unbiased, bias) = either_order(*sum)[graph[sum->input(0)].is_fixed() ? 1 : 0];
    }
    const Node* product = graph.producer(unbiased, "MatMul");
    if (product == nullptr || !graph.is_used_once(unbiased) ||
        !graph.is_vector_for(gain, unbiased) ||
        (bias != kNoValue && !graph.is_vector_for(bias, unbiased))) {
      continue;
    }
    const ValueId matrix = product->input(1);
    if (graph[matrix].is_fixed() && graph.rank(matrix) == 2 && graph.is_used_once(matrix)) {
      const ValueId row = graph.compute("Reshape", {gain, graph.integers({-1})});
      graph.set_node_name(product->name);
      const ValueId scaled =
          graph.emit("MatMul", {product->input(0), graph.compute("Mul", {matrix, row})});
      return bias == kNoValue ? scaled
                              : graph.emit("Add", {scaled, graph.compute("Mul", {bias, row})});
    }
  }
  return std::nullopt;
}

std::optional<ValueId> make_linear(Rewriter& graph, const Node& node) {
  if (node.op != "MatMul" || !graph[node.input(1)].is_fixed() || graph.rank(node.input(1)) != 2) {
    return std::nullopt;
  }
  ValueId matrix = node.input(1);
  if (graph[matrix].weight && !has_scales_by(graph[matrix], 1)) {
    matrix = graph.constant(elements_of(graph.context(), graph[matrix]), graph[matrix].name);
  }
  return graph
      .emit(make_linear_node(node.name, input_for(graph, node, graph[matrix]), {{matrix}}), 1)
      .front();
}

std::optional<ValueId> absorb_smoothing(Rewriter& graph, const Node& node) {
  const Node* step = node.op == "Linear" ? graph.producer(node.input(0)) : nullptr;
  if (step == nullptr || !input_of(node).tiles ||
      !graph.is_vector_for(step->input(1) == kNoValue ? step->input(0) : step->input(1),
                           step->input(0))) {
    return std::nullopt;
  }
  LinearInput input = input_of(node);
  const bool is_gain = step->op == "Mul" && input.gain == kNoValue;
  if (input.shift != kNoValue || !(is_gain || step->op == "Sub")) {
    return std::nullopt;
  }
  (is_gain ? input.gain : input.shift) = step->input(1);
  input.value = step->input(0);
  return graph.emit(make_linear_node(node.name, input, layers_of(node)), 1).front();
}

std::optional<ValueId> extend_linear(Rewriter& graph, const Node& node) {
  if (node.op != "Add" && !unary_function_of(node)) {
    return std::nullopt;
  }
  for (const auto& [result, other] : either_order(node)) {
    const Node* linear = graph.producer(result, "Linear");
    if (linear == nullptr || linear->outputs.size() != 1 || !graph.is_used_once(result)) {
      continue;
    }
    LinearLayer layer = layers_of(*linear).front();
    if (append_step(graph, node, result, other, layer)) {
      return graph.emit(make_linear_node(linear->name, input_of(*linear), {layer}), 1).front();
    }
  }
  return std::nullopt;
}

void merge_sibling_linears(Graph& graph) {
  std::vector<Node> nodes;
  // By input and precision: where the first such node stands.
  std::map<std::tuple<ValueId, std::string, ValueId, ValueId, const Format*>, size_t> eldest;
  std::map<size_t, std::vector<LinearLayer>> layers_at;
  for (Node& node : graph.nodes) {
    // Without a residual a layer needs only its input, so it can move up to its eldest sibling.
    const std::vector<LinearLayer> own =
        node.op == "Linear" ? layers_of(node) : std::vector<LinearLayer>();
    if (own.size() != 1 || own[0].residual != kNoValue) {
      nodes.push_back(std::move(node));
      continue;
    }
    const LinearInput input = input_of(node);
    const auto [place, is_first] = eldest.try_emplace(
        {input.value, make_linear_node("", input, {}).attributes.key(), input.shift, input.gain,
         &weight_of(graph.values[own[0].weight]).weight->format()},
        nodes.size());
    layers_at[place->second].push_back(own[0]);
    if (is_first) {
      nodes.push_back(std::move(node));
      continue;
    }
    Node& sibling = nodes[place->second];
    sibling.name += " + " + node.name;
    sibling.outputs.push_back(node.outputs[0]);
  }
  for (const auto& [place, layers] : layers_at) {
    Node merged = make_linear_node(nodes[place].name, input_of(nodes[place]), layers);
    merged.outputs = nodes[place].outputs;
    nodes[place] = std::move(merged);
  }
  graph.nodes = std::move(nodes);
}

}  // namespace samebits
