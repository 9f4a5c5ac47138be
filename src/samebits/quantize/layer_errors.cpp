#include "samebits/quantize/layer_errors.h"

#include <algorithm>
#include <cmath>

#include "samebits/base/float_mode.h"
#include "samebits/ops/cast.h"
#include "samebits/passes/passes.h"
#include "samebits/quantize/counterpart.h"
#include "samebits/quantize/samples.h"
#include "samebits/runtime/layerwise.h"

namespace samebits {

namespace {

// Names that a model's own inputs and outputs are most unlikely to have.
std::string port_name(const char* role, size_t layer) {
  return concat("samebits.", role, '.', layer);
}

double weight_outlier_of(ThreadPool& pool, const Tensor& weight) {
  double largest = 0;
  double squares = 0;
  WeightRows{weight}.for_each_strip(pool, [&](int64_t, const Tensor& rows) {
    for (const float value : std::span(rows.data<float>(), rows.count())) {
      largest = std::max<double>(largest, std::abs(value));
      squares += static_cast<double>(value) * value;
    }
  });
  return squares > 0 ? largest / std::sqrt(squares / static_cast<double>(weight.count())) : 1;
}

// Raises each channel's peak to the largest magnitude in x, which has its channels on axis 1.
void widen_peaks(const Tensor& x, std::vector<float>& peaks) {
  const int64_t inner = x.shape().count(2, x.rank());
  peaks.resize(x.shape()[1]);
  for (int64_t at = 0; at < x.count(); ++at) {
    float& peak = peaks[at / inner % x.shape()[1]];
    peak = std::max(peak, std::abs(x.data<float>()[at]));
  }
}

void note_outlier(std::vector<float> peaks, LayerError& error) {
  if (peaks.empty()) {
    return;
  }
  error.outlier_channel = std::max_element(peaks.begin(), peaks.end()) - peaks.begin();
  std::erase(peaks, 0.0F);
  std::sort(peaks.begin(), peaks.end());
  error.input_outlier = peaks.empty() ? 1 : peaks.back() / peaks[peaks.size() / 2];
}

class LayerProbe {
 public:
  LayerProbe(const Context& context, std::span<const Feeds> samples,
             const std::vector<std::string>& outputs, const TracedLayers& traced)
      : context_(context),
        samples_(samples.begin(), samples.end()),
        outputs_(outputs),
        traced_(traced) {}

  std::vector<LayerError> run(Graph floats, const Graph& quantized) {
    simplify(context_, floats);
    std::vector<LayerError> errors;
    std::vector<Graph> counterparts;
    // Maps the node that ends a layer, in the float graph, to the layer's index.
    std::map<size_t, size_t> ends;
    const CounterpartFinder finder(quantized);
    for (const Layer& layer : find_layers(context_, floats)) {
      LayerError& error = errors.emplace_back(LayerError{layer});
      std::optional<Counterpart> part = layer.graph == 0 ? finder.find(layer) : std::nullopt;
      counterparts.push_back(part ? std::move(part->graph) : Graph());
      if (part) {
        error = {layer, part->weights, part->activations, part->bytes};
        error.weight_outlier = weight_outlier_of(context_.pool, layer.rows(floats).stored);
        ends[part->includes_bias ? layer.bias_node.value() : layer.node] = errors.size() - 1;
      }
    }
    Session session(with_probes(std::move(floats), errors, ends), context_.pool.threads(),
                    context_.kernels);
    std::vector<std::string> names = outputs_;
    for (const auto& [node, layer] : ends) {
      names.insert(names.end(), {port_name("input", layer), port_name("output", layer)});
    }
    for (const Feeds& feeds : samples_) {
      exact_.push_back(session.run(names, feeds));
    }
    for (size_t place = outputs_.size(); const auto& [node, layer] : ends) {
      measure(session, std::move(counterparts[layer]), layer, place, errors[layer]);
      place += 2;
    }
    return errors;
  }

 private:
  bool is_traced(size_t layer) const { return !traced_ || std::ranges::count(*traced_, layer) > 0; }

  // Makes each layer's input and output a model's output. A new input of the model, which holds
  // zeros until the layer is measured, is subtracted from a traced layer's output.
  Graph with_probes(Graph graph, const std::vector<LayerError>& errors,
                    const std::map<size_t, size_t>& ends) {
    for (const auto& [node, layer] : ends) {
      graph.outputs.push_back({port_name("input", layer), errors[layer].layer.input(graph), {}});
    }
    std::vector<Node> old = std::exchange(graph.nodes, {});
    for (size_t index = 0; index < old.size(); ++index) {
      graph.nodes.push_back(old[index]);
      const auto end = ends.find(index);
      if (end != ends.end() && !is_traced(end->second)) {
        graph.outputs.push_back({port_name("output", end->second), old[index].outputs[0], {}});
      } else if (end != ends.end()) {
        const ValueId result = old[index].outputs[0];
        const ValueInfo info{DType::kFloat32, graph.values[result].shape, {}, {}};
        const ValueId exact = graph.add_value(info);
        const ValueId error = graph.add_value(info);
        graph.nodes.back().outputs = {exact};
        // The zeros broadcast, so their sizes are their own, and no pass may take them for the
        // output's. The Reshape then tells the passes that the output's sizes have not changed.
        for (size_t axis = 0; info.shape && axis < info.shape->size(); ++axis) {
          (*graph.values[error].shape)[axis] = Dim::opaque(error, static_cast<int64_t>(axis));
        }
        GraphBuilder builder(graph);
        const std::vector operands{builder.emit("Sub", {exact, error}),
                                   builder.emit("Shape", {exact})};
        graph.nodes.push_back({"Reshape", "", operands, {result}, {{"allowzero", int64_t{1}}}});
        graph.outputs.push_back({port_name("output", end->second), exact, {}});
        graph.inputs.push_back({port_name("error", end->second), error, {}});
        for (Feeds& feeds : samples_) {
          feeds[graph.inputs.back().name] = Tensor::zeros(
              DType::kFloat32,
              Shape::filled(info.shape ? static_cast<int>(info.shape->size()) : 0, 1));
        }
      }
    }
    return graph;
  }

  // `place` is where each sample's entry in exact_ has the layer's input, before its output.
  void measure(Session& session, Graph counterpart, size_t layer, size_t place,
               LayerError& error) const {
    const bool is_image = error.layer.op == "conv";
    std::vector<Feeds> inputs;
    std::vector<float> peaks;
    for (size_t sample = 0; sample < samples_.size(); ++sample) {
      const Tensor& x = exact_[sample][place];
      inputs.push_back({{"x", x}});
      if (error.layer.op != "embedding") {
        widen_peaks(is_image ? x : unpadded_rows(x, samples_[sample]), peaks);
      }
      const Tensor& y = exact_[sample][place + 1];
      error.uses += error.layer.op == "embedding" || y.count() == 0
                        ? 1
                        : y.count() / (is_image ? y.shape()[1] : y.shape().back());
    }
    note_outlier(peaks, error);
    if (error.weights == "float" && error.activations == "float") {
      error.effect = 0;
      return;
    }
    std::vector<Difference> effects(outputs_.size());
    run_layerwise(
        context_, std::move(counterpart), inputs, [&](size_t, std::span<const Tensor> results) {
          for (size_t sample = 0; sample < samples_.size(); ++sample) {
            const Tensor& exact = exact_[sample][place + 1];
            Feeds feeds = samples_[sample];
            error.own.add(unpadded_rows(exact, feeds), unpadded_rows(results[sample], feeds));
            if (!is_traced(layer)) {
              continue;
            }
            Tensor& lost = feeds[port_name("error", layer)] =
                Tensor(DType::kFloat32, exact.shape());
            context_.kernels.binary(Binary::kSub, exact.data<float>(), 1,
                                    results[sample].data<float>(), 1, exact.count(),
                                    lost.data<float>());
            const std::vector<Tensor> moved = session.run(outputs_, feeds);
            const auto rows = [&](const Tensor& output) {
              return unpadded_rows(cast(context_.pool, output, DType::kFloat32), feeds);
            };
            for (size_t output = 0; output < moved.size(); ++output) {
              if (moved[output].shape() == exact_[sample][output].shape()) {
                effects[output].add(rows(exact_[sample][output]), rows(moved[output]));
              }
            }
          }
        });
    if (is_traced(layer)) {
      double largest = 0;
      for (const Difference& effect : effects) {
        largest = std::max(largest, 1 - effect.cosine());
      }
      error.effect = largest;
    }
  }

  const Context& context_;
  std::vector<Feeds> samples_;
  const std::vector<std::string>& outputs_;
  const TracedLayers& traced_;
  // For each sample: the outputs, then each layer's input and output.
  std::vector<std::vector<Tensor>> exact_;
};

}  // namespace

std::vector<LayerError> measure_layers(const Context& context, Graph floats, const Graph& quantized,
                                       std::span<const Feeds> samples,
                                       const std::vector<std::string>& outputs,
                                       const TracedLayers& traced) {
  const StandardFloatMode mode;
  return LayerProbe(context, samples, outputs, traced).run(std::move(floats), quantized);
}

}  // namespace samebits
