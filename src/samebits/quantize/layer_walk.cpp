#include "samebits/quantize/layer_walk.h"

#include <algorithm>
#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/calib/greedy_search.h"
#include "samebits/files/file.h"
#include "samebits/nodes/convolution.h"
#include "samebits/ops/strided.h"
#include "samebits/quantize/samples.h"
#include "samebits/runtime/layerwise.h"

namespace samebits {

namespace {

// A cure reads at most this many elements of a layer's input, in rows that are evenly spread.
constexpr int64_t kMostElements = int64_t{1} << 24;
// A bias leaves half of int32 to the sums, and to its own correction.
constexpr float kLargestBiasCode = 0x1p30F;
constexpr float kSmallestUnit = 0x1p-100F;

Tensor gather_rows(const Context& context, bool is_image, std::span<const Tensor> batches,
                   std::span<const Feeds> samples) {
  int64_t elements = 0;
  for (const Tensor& batch : batches) {
    elements += batch.count();
  }
  // Odd, so that it does not keep to one column of an image.
  const int64_t step = ceil_div(elements, kMostElements) | 1;
  auto values = std::make_shared<std::vector<float>>();
  values->reserve(elements / step + (batches.empty() ? 0 : batches[0].count()));
  int64_t size = 1;
  int64_t seen = 0;
  for (size_t index = 0; index < batches.size(); ++index) {
    Tensor rows = batches[index];
    if (is_image) {
      const Shape order = channels_last_order(rows.rank());
      rows = Tensor(DType::kFloat32, permuted(rows.shape(), order));
      transpose(context.pool, batches[index], order, rows);
    }
    rows = unpadded_rows(rows, is_image ? Feeds() : samples[index]);
    size = rows.shape()[1];
    for (int64_t first = 0; first < rows.count(); first += size) {
      const std::span row(rows.data<float>() + first, size);
      if (seen++ % step == 0 && !std::isnan(extremes(context.kernels, row).low)) {
        values->insert(values->end(), row.begin(), row.end());
      }
    }
  }
  return {DType::kFloat32, {std::ssize(*values) / size, size}, values->data(), values};
}

class LayerWalk {
 public:
  LayerWalk(const Context& context, const Graph& graph, const Cures& cures, Rewrite& rewrite)
      : context_(context), graph_(graph), cures_(cures), rewrite_(rewrite) {}

  void run(std::span<const Feeds> samples) {
    const size_t count = rewrite_.layers.size();
    rewrite_.results.resize(count);
    const bool learns = !samples.empty() && (cures_.smoothing || cures_.bias_correction ||
                                             cures_.feedback_for_int4 || cures_.feedback_for_int8);
    std::map<ValueId, int> readers;
    for (size_t index = 0; index < count; ++index) {
      readers[weight_of(index)] += is_quantized(index) ? 1 : 0;
    }
    std::vector<ValueId> inputs;
    std::map<ValueId, std::vector<size_t>> siblings;
    for (size_t index = 0; index < count; ++index) {
      // A weight that several layers use is stored once, so it cannot be fitted to one's input.
      if (learns && is_quantized(index) && rewrite_.layers[index].op != "embedding" &&
          readers[weight_of(index)] == 1) {
        const ValueId input = rewrite_.layers[index].input(graph_);
        if (siblings[input].empty()) {
          inputs.push_back(input);
        }
        siblings[input].push_back(index);
      }
    }
    if (!inputs.empty()) {
      run_layerwise(
          context_, with_outputs(graph_, inputs), samples,
          [&](size_t output, std::span<const Tensor> batches) {
            const std::vector<size_t>& layers = siblings[inputs[output]];
            const auto is_image = [&](size_t index) { return rewrite_.layers[index].op == "conv"; };
            const bool are_images = is_image(layers[0]);
            if (std::all_of(layers.begin(), layers.end(),
                            [&](size_t index) { return is_image(index) == are_images; })) {
              quantize(layers, gather_rows(context_, are_images, batches, samples));
            }
          });
    }
    finish_without_samples();
  }

 private:
  bool is_quantized(size_t index) const { return rewrite_.choices[index].weight_bits != 0; }
  ValueId weight_of(size_t index) const { return rewrite_.layers[index].weight(graph_); }

  std::vector<float> least_scales(size_t index) const {
    const Node& node = graph_.nodes[rewrite_.layers[index].node];
    if (rewrite_.choices[index].activations != Activations::kStatic || node.op == "MatMul") {
      return {};
    }
    const float input_scale = rewrite_.grids.at(rewrite_.plan.grids.at(node.input(0))).scale;
    const Tensor bias =
        node.input(2) == kNoValue ? Tensor() : graph_.values[node.input(2)].constant;
    std::vector<float> scales(bias ? bias.count() : rewrite_.layers[index].shape[0],
                              kSmallestUnit / input_scale);
    for (int64_t i = 0; i < bias.count(); ++i) {
      scales[i] =
          std::max(scales[i], std::abs(bias.data<float>()[i]) / kLargestBiasCode / input_scale);
    }
    return scales;
  }

  // The walk ends at a layer's input, so the layer itself has not checked it.
  void check_samples(const Layer& layer, const Tensor& inputs) const {
    const Node& node = graph_.nodes[layer.node];
    const int64_t wanted =
        node.op == "Conv" ? layer.shape[1] * node.attributes.integer("group", 1) : layer.shape[0];
    if (inputs.count() > 0 && inputs.shape()[1] != wanted) {
      throw ValueError("the data does not fit the model: it gives the layer '", layer.name, "' ",
                       inputs.shape()[1], " channels, and that takes ", wanted);
    }
  }

  void quantize(const std::vector<size_t>& layers, Tensor inputs) {
    std::vector<LayerJob> jobs;
    for (const size_t index : layers) {
      const Layer& layer = rewrite_.layers[index];
      check_samples(layer, inputs);
      jobs.push_back({layer, rewrite_.choices[index], graph_.nodes[layer.node],
                      graph_.values[weight_of(index)].constant, least_scales(index)});
    }
    try {
      std::vector<QuantizedLayer> results =
          quantize_layers(context_, jobs, std::move(inputs), cures_);
      for (size_t i = 0; i < layers.size(); ++i) {
        rewrite_.results[layers[i]] = std::make_shared<QuantizedLayer>(std::move(results[i]));
        release_pages(jobs[i].weight);
      }
    } catch (const ValueError& error) {
      throw ValueError("cannot quantize the layer '", jobs[0].layer.name, "': ", error.what());
    }
  }

  // Equal for layers that can share their codes.
  std::string key_of(size_t index) const {
    const Layer& layer = rewrite_.layers[index];
    const LayerChoice& choice = rewrite_.choices[index];
    const bool is_own =
        (layer.op == "conv" || layer.table) && choice.activations == Activations::kStatic;
    return concat(is_own ? layer.name : "", ' ',
                  layer.table ? "Gather" : graph_.nodes[layer.node].op, ' ',
                  weight_of(layer.table.value_or(index)), ' ', choice.weight_bits, ' ',
                  choice.tile_size, ' ', choice.weight_method.text());
  }

  void finish_without_samples() {
    std::map<std::string, std::shared_ptr<const QuantizedLayer>> shared;
    for (size_t index = 0; index < rewrite_.layers.size(); ++index) {
      if (rewrite_.results[index] && rewrite_.layers[index].table) {
        shared.emplace(key_of(index), rewrite_.results[index]);
      }
    }
    for (size_t index = 0; index < rewrite_.layers.size(); ++index) {
      if (is_quantized(index) && !rewrite_.results[index]) {
        std::shared_ptr<const QuantizedLayer>& result = shared[key_of(index)];
        if (!result) {
          quantize({index}, {});
          result = rewrite_.results[index];
        }
        rewrite_.results[index] = result;
      }
    }
  }

  const Context& context_;
  const Graph& graph_;
  const Cures& cures_;
  Rewrite& rewrite_;
};

}  // namespace

void quantize_each_layer(const Context& context, const Graph& graph, std::span<const Feeds> samples,
                         const Cures& cures, Rewrite& rewrite) {
  LayerWalk(context, graph, cures, rewrite).run(samples);
}

}  // namespace samebits
