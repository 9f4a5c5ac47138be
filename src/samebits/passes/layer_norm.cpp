// (x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon) * gain + bias, over the last axis.
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// x, if `value` is its mean over the last axis with that axis kept.
ValueId averaged(Rewriter& graph, ValueId value) {
  const Node* mean = graph.producer(value, "ReduceMean");
  if (mean == nullptr || mean->input(1) == kNoValue ||
      mean->attributes.integer("keepdims", 1) == 0) {
    return kNoValue;
  }
  const std::optional<Dims>& axes = graph[mean->input(1)].elements;
  return axes == Dims{-1} || axes == Dims{graph.rank(mean->input(0)) - 1} ? mean->input(0)
                                                                          : kNoValue;
}

bool is_square_of(Rewriter& graph, ValueId value, ValueId x) {
  const Node* node = graph.producer(value);
  return node != nullptr && node->input(0) == x &&
         ((node->op == "Mul" && node->input(1) == x) ||
          (node->op == "Pow" && graph.scalar_of(node->input(1)) == 2.0F));
}

// The Sqrt that a node divides by, directly or through a reciprocal, and what it divides.
std::pair<const Node*, ValueId> division_by_root(Rewriter& graph, const Node& node) {
  if (node.op == "Div") {
    return {graph.producer(node.input(1), "Sqrt"), node.input(0)};
  }
  for (const auto& [numerator, factor] : either_order(node)) {
    const Node* inverse = node.op == "Mul" ? graph.producer(factor) : nullptr;
    if (inverse != nullptr &&
        (inverse->op == "Reciprocal" ||
         (inverse->op == "Div" && graph.scalar_of(inverse->input(0)) == 1.0F))) {
      return {graph.producer(inverse->inputs.back(), "Sqrt"), numerator};
    }
  }
  return {nullptr, kNoValue};
}

bool is_all_ones(const Tensor& gain) {
  return gain && std::all_of(gain.data<float>(), gain.data<float>() + gain.count(),
                             [](float x) { return x == 1; });
}

}  // namespace

std::optional<ValueId> fuse_layer_norm(Rewriter& graph, const Node& node) {
  const auto [root, centred] = division_by_root(graph, node);
  const Node* sum = root != nullptr ? graph.producer(root->input(0), "Add") : nullptr;
  if (sum == nullptr) {
    return std::nullopt;
  }
  const auto miss = [&](const char* reason) {
    graph.report("layer norm", node, reason);
    return std::nullopt;
  };
  for (const auto& [variance, offset] : either_order(*sum)) {
    const std::optional<float> epsilon = graph.scalar_of(offset);
    if (!epsilon || graph.producer(variance, "ReduceMean") == nullptr) {
      continue;
    }
    if (!is_square_of(graph, averaged(graph, variance), centred)) {
      return miss("the variance is not the mean square along the last axis alone");
    }
    const Node* difference = graph.producer(centred, "Sub");
    if (difference == nullptr || averaged(graph, difference->input(1)) != difference->input(0)) {
      return miss("the mean is not subtracted first");
    }
    const ValueId x = difference->input(0);
    if (!graph.same_shape(x, node.outputs[0]) || !graph[x].shape->back().is_constant()) {
      return miss("the size of the last axis is not fixed");
    }
    const ValueId ones =
        graph.constant(Tensor::filled(DType::kFloat32, {graph[x].shape->back().value()}, 1.0F));
    return graph.emit("LayerNormalization", {x, ones}, {{"epsilon", *epsilon}});
  }
  return std::nullopt;
}

std::optional<ValueId> fuse_rms_norm(Rewriter& graph, const Node& node) {
  for (const auto& [normalised, gain] : either_order(node)) {
    const Node* norm = node.op == "Mul" ? graph.producer(normalised, "RmsNorm") : nullptr;
    if (norm != nullptr && norm->inputs.size() == 1 && graph.is_used_once(normalised) &&
        graph.is_vector_for(gain, normalised)) {
      return graph.emit(norm->op, {norm->input(0), gain}, norm->attributes);
    }
  }
  const auto [root, x] = division_by_root(graph, node);
  const Node* sum = root != nullptr ? graph.producer(root->input(0), "Add") : nullptr;
  if (sum == nullptr || !graph.same_shape(x, node.outputs[0]) || graph.rank(x) < 1) {
    return std::nullopt;
  }
  for (const auto& [mean_square, offset] : either_order(*sum)) {
    const std::optional<float> epsilon = graph.scalar_of(offset);
    if (epsilon && is_square_of(graph, averaged(graph, mean_square), x)) {
      return graph.emit("RmsNorm", {x}, {{"epsilon", *epsilon}});
    }
  }
  return std::nullopt;
}

std::optional<ValueId> absorb_gain_and_bias(Rewriter& graph, const Node& node) {
  if (node.op != "Mul" && node.op != "Add") {
    return std::nullopt;
  }
  for (const auto& [normalised, vector] : either_order(node)) {
    const Node* norm = graph.producer(normalised, "LayerNormalization");
    if (norm == nullptr || norm->input(2) != kNoValue || !graph.is_used_once(normalised) ||
        !graph.is_vector_for(vector, normalised) ||
        graph[norm->input(1)].shape != Dims{graph[vector].constant.count()} ||
        (node.op == "Mul" && !is_all_ones(graph[norm->input(1)].constant))) {
      continue;
    }
    Node extended = *norm;
    extended.inputs.resize(node.op == "Mul" ? 2 : 3);
    extended.inputs.back() = graph.constant(
        graph[vector].constant.reshaped({graph[vector].constant.count()}), graph[vector].name);
    return graph.emit(extended, 1).front();
  }
  return std::nullopt;
}

}  // namespace samebits
