#include "samebits/quantize/layer_walk.h"

#include <algorithm>
#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/calib/greedy_search.h"
#include "samebits/nodes/convolution.h"
#include "samebits/ops/strided.h"
#include "samebits/quantize/samples.h"
#include "samebits/runtime/layerwise.h"

namespace samebits {

namespace {

// A cure reads at most this many elements of a layer's input, in rows that are evenly spread.
constexpr int64_t kMostElements = int64_t{1} << 24;
// A bias takes at most half of int32's range, which leaves room for the sums and for correction.
constexpr float kLargestBiasCode = 0x1p30F;
constexpr float kSmallestUnit = 0x1p-100F;

// A layer's input as [samples, channels], without padded tokens and rows that are not finite.
Tensor gather_rows(const Context& context, bool is_image, std::span<const Tensor> batches,
                   std::span<const Feeds> samples) {
  int64_t elements = 0;
  for (const Tensor& batch : batches) {
    elements += batch.count();
  }
  // An odd step does not keep to one column of an image.
  const int64_t step = ceil_div(elements, kMostElements) | 1;
  auto values = std::make_shared<std::vector<float>>();
  values->reserve(elements / step + (batches.empty() ? 0 : batches[0].count()));
  int64_t size = 1;
  int64_t seen = 0;
  for (size_t index = 0; index < batches.size(); ++index) {
    const Tensor& batch = batches[index];
    const Tensor rows =
        is_image
            ? unpadded_rows(transpose(context.pool, batch, channels_last_order(batch.rank())), {})
            : unpadded_rows(batch, samples[index]);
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

std::vector<float> least_scales(const Graph& graph, const Layer& layer, float input_scale) {
  const ValueId bias_id = graph.nodes[layer.node].input(2);
  const Tensor bias = bias_id == kNoValue ? Tensor() : graph.values[bias_id].constant;
  std::vector<float> scales(layer.rows(graph).count(), kSmallestUnit / input_scale);
  for (int64_t i = 0; i < bias.count(); ++i) {
    // The groups of a transposed convolution share their scales, so there may be more biases.
    float& scale = scales[i % std::ssize(scales)];
    scale = std::max(scale, std::abs(bias.data<float>()[i]) / kLargestBiasCode / input_scale);
  }
  return scales;
}

// The float model is run only as far as the layers' inputs, so no node has checked these samples.
void check_samples(const Node& node, const Layer& layer, const Tensor& inputs) {
  const int64_t wanted =
      node.op == "Conv" ? layer.shape[1] * node.attributes.integer("group", 1) : layer.shape[0];
  if (inputs.count() > 0 && inputs.shape()[1] != wanted) {
    throw ValueError("the data does not fit the model: it gives the layer '", layer.name, "' ",
                     inputs.shape()[1], " channels, and that takes ", wanted);
  }
}

// Layers with equal keys share one quantized weight.
std::string sharing_key(const Graph& graph, const Rewrite& rewrite, const LayerJob& job) {
  const Layer& owner = job.layer.table ? rewrite.jobs[*job.layer.table].layer : job.layer;
  const bool is_own = (job.layer.op == "conv" || job.layer.table) && job.rule.act_static_scale;
  return concat(is_own ? job.layer.name : "", ' ', graph.nodes[owner.node].op, ' ',
                owner.weight(graph), ' ', job.rule.weight_format->name, ' ', job.rule.tile_size,
                ' ', job.rule.weight_method.text());
}

}  // namespace

void quantize_each_layer(const Context& context, const Graph& graph, std::span<const Feeds> samples,
                         const Cures& cures, Rewrite& rewrite) {
  std::vector<LayerJob*> jobs;
  std::map<ValueId, int> readers;
  for (LayerJob& job : rewrite.jobs) {
    if (job.rule.weight_format != nullptr) {
      jobs.push_back(&job);
      ++readers[job.layer.weight(graph)];
    }
    if (job.rule.act_static_scale && job.layer.op == "conv") {
      job.least_scales =
          least_scales(graph, job.layer, rewrite.grid_of(job.layer.input(graph)).scale);
    }
  }
  // The layers to cure, by their input. A weight that several layers use is stored only once, so
  // no one layer's input can cure it.
  std::map<ValueId, std::vector<LayerJob*>> siblings;
  for (LayerJob* job : jobs) {
    if (job->layer.op != "embedding" && readers[job->layer.weight(graph)] == 1) {
      siblings[job->layer.input(graph)].push_back(job);
    }
  }
  std::map<std::string, std::shared_ptr<const QuantizedLayer>> shared;
  const auto quantize = [&](const std::vector<LayerJob*>& group, Tensor inputs) {
    for (const LayerJob* job : group) {
      check_samples(graph.nodes[job->layer.node], job->layer, inputs);
    }
    try {
      quantize_layers(context, graph, group, std::move(inputs), cures);
    } catch (const ValueError& error) {
      throw ValueError("cannot quantize the layer '", group[0]->layer.name, "': ", error.what());
    }
    for (const LayerJob* job : group) {
      shared.emplace(sharing_key(graph, rewrite, *job), job->result);
    }
  };
  const auto cure = [&](size_t output, std::span<const Tensor> batches) {
    const auto& group = std::next(siblings.begin(), static_cast<int64_t>(output))->second;
    const auto is_image = [](const LayerJob* job) { return job->layer.op == "conv"; };
    if (std::all_of(group.begin(), group.end(), is_image) ||
        std::none_of(group.begin(), group.end(), is_image)) {
      quantize(group, gather_rows(context, is_image(group[0]), batches, samples));
    }
  };
  if (!samples.empty() && !siblings.empty() &&
      (cures.smoothing || cures.bias_correction || cures.feedback_for_int4 ||
       cures.feedback_for_int8)) {
    run_layerwise(context, with_outputs(graph, siblings), samples, cure);
  }
  for (LayerJob* job : jobs) {
    const auto found = shared.find(sharing_key(graph, rewrite, *job));
    if (found == shared.end()) {
      quantize({job}, {});
    } else if (!job->result) {
      job->result = found->second;
    }
  }
}

}  // namespace samebits
