// What can go into a convolution: a scale and a shift for each channel into its weights, and the
// element-wise steps that follow it into its epilogue.
#include "samebits/nodes/convolution.h"

#include "samebits/nodes/kinds.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

using Input = ConvolutionInput;

// Whether a constant has one element, or one for each channel of the "layer"'s result.
bool is_by_channel(Rewriter& graph, ValueId value, Match& m) {
  const Tensor& factors = graph[value].constant;
  const int rank = graph.rank(m["layer"]);
  const int axis = factors.rank() - (rank - 1);
  return factors.rank() <= rank &&
         (factors.count() == 1 || (axis >= 0 && factors.shape()[axis] == factors.count() &&
                                   (*graph[m["layer"]].shape)[1] == factors.count()));
}

// The layer's weight, with each output channel multiplied by its gain.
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

RewriteRule fold_into_weights() {
  const Pattern weight = any().where([](Rewriter& graph, ValueId x) {
    return graph[x].is_fixed() && product(*graph[x].shape) != 0;
  });
  const Pattern conv = op("Conv|ConvTranspose", {any(), weight, absent() | constant()}).once();
  const Pattern other = constant("other").dtype(DType::kFloat32).where(is_by_channel);
  return either_order("Mul|Add", conv.as("layer"), other).rewrite([](Rewriter& graph, Match& m) {
    const std::string& step = m.root().op;
    Node layer = m.node("layer");
    layer.inputs.resize(3, kNoValue);
    const ValueId channels = graph.integers({(*graph[m["layer"]].shape)[1].value()});
    const ValueId list = graph.compute(
        "Expand", {graph.compute("Reshape", {m["other"], graph.integers({-1})}), channels});
    if (layer.inputs[2] != kNoValue) {
      layer.inputs[2] = graph.compute(step, {layer.inputs[2], list});
    } else if (step == "Add") {
      layer.inputs[2] = list;
    }
    if (step == "Mul") {
      layer.inputs[1] = scaled_weight(graph, layer, list);
    }
    return graph.emit(layer, 1).front();
  });
}

RewriteRule extend_convolution() {
  const auto is_elementwise = [](const Node& node) { return operator_of(node).is_elementwise; };
  const Pattern conv = op(is_fused_convolution).dtype(DType::kFloat32).once().as("layer");
  return either_order(is_elementwise, conv, "other").rewrite([](Rewriter& graph, Match& m) {
    Node layer = m.node("layer");
    return append_step(graph, m.root(), m["layer"], m["other"], layer)
               ? graph.emit(layer, 1).front()
               : kNoValue;
  });
}

RewriteRule fuse_silu() {
  return ("x" * op("Sigmoid", {"x"})).rewrite([](Rewriter& graph, Match& m) {
    return graph.emit("Silu", {m["x"]});
  });
}

// A mean over every axis of an image but the batch and the channels.
RewriteRule recognize_global_pool() {
  const Pattern images = any("images").rank(4).dtype(DType::kFloat32);
  return op("ReduceMean", {images, constant("axes")}).rewrite([](Rewriter& graph, Match& m) {
    const Tensor& axes = graph[m["axes"]].constant;
    if (axes.count() != 2 || normalize_axis(axes.integer_at(0), 4) < 2 ||
        normalize_axis(axes.integer_at(1), 4) < 2) {
      return kNoValue;
    }
    const ValueId pooled = graph.emit("GlobalAveragePool", {m["images"]});
    return m.root().attributes.integer("keepdims", 1) != 0 ? pooled
                                                           : graph.emit("Flatten", {pooled});
  });
}

}  // namespace samebits
