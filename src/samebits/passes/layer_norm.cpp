// Layer norm is (x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon) * gain + bias, over the last
// axis. RMS norm subtracts no mean and adds no bias.
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// The mean over the last axis, with that axis kept.
Pattern mean(const Pattern& x) {
  return op("ReduceMean", {x, present()}).where([](Rewriter& graph, const Node& node) {
    const std::optional<Dims>& axes = graph[node.input(1)].elements;
    return node.attributes.integer("keepdims", 1) != 0 &&
           (axes == Dims{-1} || axes == Dims{graph.rank(node.input(0)) - 1});
  });
}

Pattern square(const Pattern& x) { return op("Mul", {x, x}) | op("Pow", {x, 2.0F}); }
Pattern inverse(const Pattern& x) { return op("Reciprocal", {x}) | (1.0F / x); }

Pattern normalised(const Pattern& x, const Pattern& variance) {
  const Pattern root = op("Sqrt", {variance + scalar("epsilon")});
  // In a product of two inverses, only the second counts as the division.
  return (x / root) | op("Mul", {x, inverse(root)}) |
         op("Mul", {inverse(root), x.unless(inverse(any()))});
}

bool is_all_ones(Rewriter& graph, ValueId value) {
  const Tensor& gain = graph[value].constant;
  return gain && std::all_of(gain.data<float>(), gain.data<float>() + gain.count(),
                             [](float x) { return x == 1; });
}

}  // namespace

RewriteRule fuse_layer_norm() {
  const Pattern variance = mean(square("centred"));
  const Pattern centred = "x" - mean("x");
  const Pattern norm = normalised("centred", op("ReduceMean").as("variance"));
  return norm.rewrite([=](Rewriter& graph, Match& m) {
    const auto miss = [&](const char* why) { return graph.report("layer norm", m.root(), why); };
    if (!m.fits(m["variance"], variance)) {
      return miss("the variance is not the mean square along the last axis alone");
    }
    if (!m.fits(m["centred"], centred)) {
      return miss("the mean is not subtracted first");
    }
    if (!graph.same_shape(m["x"], m.value()) || !graph[m["x"]].shape->back().is_constant()) {
      return miss("the size of the last axis is not fixed");
    }
    const Tensor ones =
        Tensor::filled(DType::kFloat32, {graph[m["x"]].shape->back().value()}, 1.0F);
    return graph.emit("LayerNormalization", {m["x"], graph.constant(ones)},
                      {{"epsilon", *graph.scalar_of(m["epsilon"])}});
  });
}

RewriteRule absorb_gain_and_bias() {
  const auto norm = [](const Pattern& gain) {
    return op("LayerNormalization", {any(), gain.as("gain"), absent()}).once().as("norm");
  };
  const Pattern vector = vector_for("norm").as("vector");
  const Pattern step = (norm(any().where(is_all_ones)) * vector) | (norm(any()) + vector);
  return step.rewrite([](Rewriter& graph, Match& m) {
    const Value& given = graph[m["vector"]];
    if (graph[m["gain"]].shape != Dims{given.constant.count()}) {
      return kNoValue;
    }
    Node extended = m.node("norm");
    extended.inputs.resize(m.root().op == "Mul" ? 2 : 3);
    extended.inputs.back() =
        graph.constant(given.constant.reshaped({given.constant.count()}), given.name);
    return graph.emit(extended, 1).front();
  });
}

RewriteRule fuse_rms_norm() {
  return normalised("x", mean(square("x"))).rewrite([](Rewriter& graph, Match& m) {
    return graph.same_shape(m["x"], m.value()) && graph.rank(m["x"]) >= 1
               ? graph.emit("RmsNorm", {m["x"]}, {{"epsilon", *graph.scalar_of(m["epsilon"])}})
               : kNoValue;
  });
}

RewriteRule absorb_rms_gain() {
  const Pattern norm = op("RmsNorm", {"x", absent()}).once().as("norm");
  return (norm * vector_for("norm").as("gain")).rewrite([](Rewriter& graph, Match& m) {
    return graph.emit("RmsNorm", {m["x"], m["gain"]}, m.node("norm").attributes);
  });
}

}  // namespace samebits
