// A product with a constant matrix, with the bias, activation and residual that follow it. The
// epilogue rounds as the separate nodes would, so joining them changes no bit.
#include "samebits/nodes/linear.h"

#include "samebits/nodes/kinds.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

Pattern fixed_matrix() {
  return any("matrix").rank(2).where(
      [](Rewriter& graph, ValueId x) { return graph[x].is_fixed(); });
}

// An input that is rounded in tiles meets a weight in tiles as integers, if the tiles line up.
LinearInput input_for(Rewriter& graph, const Node& product, const Value& matrix) {
  const Node* calibrated = graph.producer(product.input(0), "RoundCalibratedTiles");
  const Node* rounded =
      calibrated != nullptr ? calibrated : graph.producer(product.input(0), "RoundTiles");
  if (rounded == nullptr || !matrix.is_transposed || !matrix.weight->granularity().tile_size ||
      !matrix.weight->format().multiplies_as_integers()) {
    return {product.input(0)};
  }
  const int64_t depth = matrix.weight->shape()[1];
  const int64_t block = *matrix.weight->granularity().tile_size;
  const int64_t tile_size = std::min(graph[rounded->input(1)].constant.integer_at(0), depth);
  if (matrix.weight->format().blocks != nullptr) {
    const bool fits =
        calibrated == nullptr && InputTiles{tile_size, scaling_of(*rounded)} == kGroupTiles;
    return fits ? LinearInput{rounded->input(0), kGroupTiles} : LinearInput{product.input(0)};
  }
  if (block < depth && block % tile_size != 0) {
    graph.report(kIntegerLayer, product, "a tile of its input spans several blocks of its weight");
    return {product.input(0)};
  }
  LinearInput input{rounded->input(0), InputTiles{tile_size, scaling_of(*rounded)}};
  if (calibrated != nullptr) {
    input.method = calibrated->attributes.text("method", "");
    input.settings = graph[calibrated->input(2)].constant;
  }
  return input;
}

}  // namespace

// A gain for each output, such as a layer scale, would keep the residual out of the epilogue.
RewriteRule fold_gain_into_matrix() {
  const Pattern product = op("MatMul", {"x", fixed_matrix().once()}).once().as("product");
  const Pattern result = product | (product + vector_for("product").as("bias")).once();
  return (result * vector_for("product").as("gain")).rewrite([](Rewriter& graph, Match& m) {
    const ValueId row = graph.compute("Reshape", {m["gain"], graph.integers({-1})});
    graph.set_node_name(m.node("product").name);
    const ValueId scaled = graph.emit("MatMul", {m["x"], graph.compute("Mul", {m["matrix"], row})});
    return m.has("bias") ? graph.emit("Add", {scaled, graph.compute("Mul", {m["bias"], row})})
                         : scaled;
  });
}

RewriteRule make_linear() {
  return op("MatMul", {any(), fixed_matrix()}).rewrite([](Rewriter& graph, Match& m) {
    ValueId matrix = m["matrix"];
    if (graph[matrix].weight && !has_scales_by(graph[matrix], 1)) {
      matrix = graph.constant(elements_of(graph.context(), graph[matrix]), graph[matrix].name);
    }
    const LinearInput input = input_for(graph, m.root(), graph[matrix]);
    return graph.emit(make_linear_node(m.root().name, input, {{matrix}}), 1).front();
  });
}

// Smoothing makes a layer's input (x - shift) * gain, which the layer can compute as it rounds.
RewriteRule absorb_smoothing() {
  const Pattern step = op("Mul|Sub", {"x", vector_for("x").as("vector")}).as("step");
  return op("Linear", {step}).rewrite([](Rewriter& graph, Match& m) {
    LinearInput input = input_of(m.root());
    ValueId& place = m.node("step").op == "Mul" ? input.gain : input.shift;
    if (!input.tiles || input.settings || input.shift != kNoValue || place != kNoValue) {
      return kNoValue;
    }
    place = m["vector"];
    input.value = m["x"];
    return graph.emit(make_linear_node(m.root().name, input, layers_of(m.root())), 1).front();
  });
}

// The epilogue adds a bias, then applies an activation, then adds a residual.
RewriteRule extend_linear() {
  const auto is_open = [](const Node& node) {
    return node.op == "Linear" && node.outputs.size() == 1 &&
           layers_of(node).front().residual == kNoValue;
  };
  const auto is_activation = [](const Node& node) { return unary_function_of(node).has_value(); };
  const Pattern linear = op(is_open).once().as("linear");
  const Pattern step = (linear + (vector_for("linear").as("bias") | "residual")) |
                       op(is_activation, {linear}).as("activation");
  return step.rewrite([](Rewriter& graph, Match& m) {
    const Node& node = m.node("linear");
    LinearLayer layer = layers_of(node).front();
    if (m.has("bias") && layer.activation == Unary::kIdentity && layer.bias == kNoValue) {
      layer.bias = m["bias"];
    } else if (m.has("activation") && layer.activation == Unary::kIdentity) {
      layer.activation = *unary_function_of(m.root());
    } else if (m.has("residual") && graph.same_shape(m["linear"], m["residual"])) {
      layer.residual = m["residual"];
    } else {
      return kNoValue;
    }
    return graph.emit(make_linear_node(node.name, input_of(node), {layer}), 1).front();
  });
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
