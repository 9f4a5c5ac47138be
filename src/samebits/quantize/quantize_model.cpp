#include "samebits/quantize/quantize_model.h"

#include <algorithm>
#include <utility>

#include "samebits/base/float_mode.h"
#include "samebits/files/file.h"
#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/operator.h"
#include "samebits/nodes/weights.h"
#include "samebits/onnx/onnx.h"
#include "samebits/passes/passes.h"
#include "samebits/quantize/layer_walk.h"

namespace samebits {

namespace {

std::vector<std::string> cures_of(const Layer& layer, const QuantizedLayer* result) {
  std::vector<std::string> names;
  if (result == nullptr || layer.op == "embedding") {
    return names;
  }
  const bool is_smoothed = !result->smoothing.gain.empty() || !result->smoothing.shift.empty();
  for (const auto& [name, is_applied] :
       {std::pair("smooth", is_smoothed), std::pair("bias", !result->offsets.empty()),
        std::pair("gptq", result->has_feedback)}) {
    if (is_applied) {
      names.emplace_back(name);
    }
  }
  return names;
}

}  // namespace

Graph& ModelQuantizer::graph(const Context& context) {
  if (!graph_) {
    Graph graph = source_.graph;
    if (has_node(graph, [](const Node& node) {
          return operator_of(node).fused || is_quantized_operator(node);
        })) {
      throw ModelError("'", name_,
                       "' is already quantized; run it as it is, or quantize the float model");
    }
    simplify(context, graph);
    for_each_graph(graph, [&](Graph& own, size_t /*number*/) {
      for (Value& value : own.values) {
        if (value.weight) {
          value = {ValueInfo::of_constant(elements_of(context, value)), value.name};
        }
      }
    });
    graph_ = std::move(graph);
  }
  return *graph_;
}

ModelQuantizer::ModelQuantizer(const Context& context, LoadedModel source, std::string name)
    : source_(std::move(source)), name_(std::move(name)) {
  const StandardFloatMode mode;
  layers_ = find_layers(graph(context));
  for_each_graph(graph(context), [&](const Graph& floats, size_t number) {
    for (Layer& layer : layers_) {
      if (layer.graph == number && layer.refusal.empty()) {
        const Tensor& weight = floats.values[layer.weight(floats)].constant;
        layer.refusal = obstacle_in(context, layer, weight);
        release_pages(weight);
      }
    }
  });
  std::string reasons;
  for (const Layer& layer : layers_) {
    reasons += concat("; '", layer.name, "' stays in float because ", layer.refusal);
  }
  if (std::none_of(layers_.begin(), layers_.end(),
                   [](const Layer& layer) { return layer.refusal.empty(); })) {
    throw ModelError("'", name_,
                     "' has no linear layer, convolution or embedding table to quantize", reasons);
  }
}

void ModelQuantizer::choose(const Context& context, std::vector<LayerChoice> choices) {
  if (choices.size() != layers_.size()) {
    throw ValueError("there are ", choices.size(), " choices for ", layers_.size(), " layers");
  }
  std::set<size_t> static_nodes;
  std::map<size_t, ObserverSettings> settings;
  for (size_t index = 0; index < layers_.size(); ++index) {
    const LayerChoice& choice = choices[index];
    check_choice(layers_[index], choice);
    if (choice.activations == Activations::kStatic) {
      static_nodes.insert(layers_[index].node);
      settings.emplace(
          layers_[index].node,
          ObserverSettings{
              &format_named(choice.is_signed ? "int8" : "uint8"), {}, choice.activation_method});
    }
  }
  choices_ = std::move(choices);
  plan_ = plan_static(graph(context), static_nodes);
  std::map<ValueId, ObserverSettings> wanted;
  for (const auto& [value, node] : plan_.observed) {
    wanted.emplace(value, settings.at(node));
  }
  ranges_ =
      wanted.empty() ? nullptr : std::make_unique<RangeCollector>(context, graph(context), wanted);
}

void ModelQuantizer::observe(const Feeds& feeds) {
  if (ranges_) {
    ranges_->observe(feeds);
  }
}

QuantizeReport ModelQuantizer::write(const Context& context, const std::filesystem::path& output,
                                     std::span<const Feeds> samples, const Cures& cures) {
  const StandardFloatMode mode;
  if (std::all_of(choices_.begin(), choices_.end(),
                  [](const LayerChoice& choice) { return choice.weight_bits == 0; })) {
    throw ValueError("every layer is left in float, so there is nothing to quantize");
  }
  Rewrite outermost{{}, {}, {}, std::exchange(plan_, {})};
  for (const auto& [value, node] : outermost.plan.observed) {
    outermost.grids[value] = ranges_->grid_of(value);
  }
  Graph floats = std::move(graph(context));
  graph_.reset();
  ranges_.reset();
  QuantizeReport report{source_.stored_bytes, 0, {}};
  for_each_graph(floats, [&](Graph& own, size_t number) {
    const size_t first = report.cures.size();
    const auto count = std::count_if(layers_.begin(), layers_.end(),
                                     [&](const Layer& layer) { return layer.graph == number; });
    Rewrite rewrite = number == 0 ? outermost : Rewrite();
    rewrite.layers = std::span(layers_).subspan(first, count);
    rewrite.choices = std::span(choices_).subspan(first, count);
    quantize_each_layer(context, own, number == 0 ? samples : samples.first(0), cures, rewrite);
    for (size_t index = 0; index < rewrite.layers.size(); ++index) {
      report.cures.push_back(cures_of(rewrite.layers[index], rewrite.results[index].get()));
    }
    rewrite_graph(context, rewrite, own);
  });
  choices_.clear();
  report.output_bytes = write_onnx(floats, output);
  return report;
}

QuantizeReport quantize_model(const Context& context, const std::filesystem::path& source,
                              const std::filesystem::path& output) {
  ModelQuantizer quantizer(context, source);
  std::vector<LayerChoice> choices;
  for (const Layer& layer : quantizer.layers()) {
    choices.push_back(default_choice(layer, 8, Activations::kDynamic));
  }
  quantizer.choose(context, std::move(choices));
  return quantizer.write(context, output);
}

}  // namespace samebits
