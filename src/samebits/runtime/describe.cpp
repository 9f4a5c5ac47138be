#include "samebits/runtime/describe.h"

#include "samebits/formats/format.h"
#include "samebits/nodes/convolution.h"
#include "samebits/nodes/experts.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/operator.h"

namespace samebits {

namespace {

// Lists a step that runs inside the node, once.
void note(NodeSummary& summary, bool is_present, std::string_view step) {
  if (is_present && std::ranges::count(summary.fused, step) == 0) {
    summary.fused.emplace_back(step);
  }
}

// The precision is that of the arithmetic. Beside float arithmetic, narrower weights get a note.
NodeSummary summary_for(const Value& value, bool is_integer) {
  NodeSummary summary{std::string(name_of(value.dtype)), {}};
  if (value.weight && is_integer) {
    const Format& format = value.weight->format();
    summary.precision = format.is_integer() ? concat("int", format.bits) : concat(format.name);
  } else if (value.weight && value.weight->format().unpacked != value.dtype) {
    summary.fused.push_back(concat(value.weight->format().name, " weights"));
  }
  return summary;
}

NodeSummary summarize_convolution(const Graph& graph, const Node& node) {
  NodeSummary summary = summary_for(graph.values[node.input(ConvolutionInput::kWeight)], false);
  const auto activation = static_cast<Unary>(node.attributes.integer("activation", 0));
  note(summary, node.input(ConvolutionInput::kBias) != kNoValue, "bias");
  note(summary, activation != Unary::kIdentity, name_of(activation));
  note(summary, node.input(ConvolutionInput::kResidual) != kNoValue, "residual");
  note(summary, node.attributes.contains("low"), "clamp");
  note(summary, node.attributes.contains("output_grid"), "requantize");
  return summary;
}

// What runs on fused kernels inside the bodies, by precision.
NodeSummary summarize_bodies(const Graph& graph, const Node& node) {
  std::map<std::string, int> counts;
  for (const auto& body : node.bodies) {
    for (const Node& inner : body->nodes) {
      if (operator_of(inner).fused || !inner.bodies.empty()) {
        ++counts[concat(summarize(*body, inner).precision, ' ', inner.op)];
      }
    }
  }
  NodeSummary summary{std::string(name_of(graph.values[node.outputs[0]].dtype)), {}};
  for (const auto& [kind, count] : counts) {
    summary.fused.push_back(concat(count, ' ', kind));
  }
  return summary;
}

using Shapes = std::unordered_map<ValueId, Shape>;

// How many multiply-adds make one element of the output.
double depth_of(const Node& node, const Shapes& shapes) {
  std::vector<Shape> inputs;
  for (const ValueId input : node.inputs) {
    inputs.push_back(shapes.contains(input) ? shapes.at(input) : Shape());
  }
  const auto multiply_adds = operator_of(node).multiply_adds;
  return multiply_adds != nullptr ? multiply_adds(inputs, shapes.at(node.outputs[0])) : 0;
}

NodeWork work_of(const Graph& graph, const Node& node, const Shapes& shapes) {
  const auto bytes = [&](ValueId value) {
    const QTensor* weight = graph.values[value].weight.get();
    return static_cast<double>(weight != nullptr
                                   ? weight->stored_bytes()
                                   : bytes_of(graph.values[value].dtype, shapes.at(value)));
  };
  NodeWork work;
  for (const ValueId output : node.outputs) {
    if (const int64_t count = shapes.at(output).count(); count > 0) {
      work.operations += 2 * static_cast<double>(count) * depth_of(node, shapes);
      work.bytes += bytes(output);
    }
  }
  const double written = work.bytes;
  const bool selects = operator_of(node).selects;
  for (const ValueId input : node.inputs) {
    if (input != kNoValue && !graph.values[input].constant) {
      work.bytes += selects ? std::min(written, bytes(input)) : bytes(input);
    }
  }
  return work;
}

}  // namespace

std::vector<NodeWork> count_work(const Context& context, const Graph& graph,
                                 std::span<const Shape> inputs) {
  const Plan plan = make_plan(context, graph, inputs);
  const Shapes shapes = planned_shapes(graph, plan, inputs);
  std::vector<NodeWork> work(graph.nodes.size());
  for (const Step& step : plan.steps) {
    const Node& node = graph.nodes[step.node];
    if (!step.outputs.empty() && node.bodies.empty() && !step.op->is_view()) {
      work[step.node] = work_of(graph, node, shapes);
    }
  }
  return work;
}

NodeSummary summarize(const Graph& graph, const Node& node) {
  if (!node.bodies.empty()) {
    return summarize_bodies(graph, node);
  }
  const auto dtype = [&](ValueId value) { return std::string(name_of(graph.values[value].dtype)); };
  if (node.op == "Embedding") {
    const Value& table = graph.values[node.input(0)];
    return summary_for(table, !table.weight->format().is_plain());
  }
  if (node.op.ends_with("Attention")) {
    NodeSummary summary{node.attributes.contains("code_bits") ? "int16" : "float32", {}};
    note(summary, node.input(3) != kNoValue, "mask");
    return summary;
  }
  if (is_fused_convolution(node)) {
    return summarize_convolution(graph, node);
  }
  if (node.op == "Experts") {
    const std::array layers = expert_of(node, 0).layers;
    NodeSummary summary = summary_for(graph.values[layers[0].weight], layers[0].tiles.has_value());
    summary.layers = layers.size() * count_experts(node);
    return summary;
  }
  if (node.op != "Linear") {
    return {dtype(node.outputs[0]), {}};
  }
  const std::vector<LinearLayer> layers = layers_of(node);
  NodeSummary summary =
      summary_for(graph.values[layers[0].weight], input_of(node).tiles.has_value());
  summary.layers = layers.size();
  note(summary, input_of(node).shift != kNoValue || input_of(node).gain != kNoValue, "smoothing");
  for (const LinearLayer& layer : layers) {
    note(summary, layer.bias != kNoValue, "bias");
    note(summary, layer.activation != Unary::kIdentity, name_of(layer.activation));
    note(summary, layer.residual != kNoValue, "residual");
  }
  return summary;
}

}  // namespace samebits
