#include "samebits/quantize/quantized_layer.h"

#include <algorithm>
#include <numeric>

#include "samebits/base/slabs.h"
#include "samebits/calib/greedy_search.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"
#include "samebits/quantize/block_scales.h"
#include "samebits/quantize/weight_scales.h"

namespace samebits {

namespace {

// With fewer rows than this, means and peaks are mostly chance.
constexpr int64_t kFewestSamples = 32;
// The factor of a layer's scales is searched on this many of its rows.
constexpr int64_t kSearchedRows = 64;

// The system gets a slab back when it is freed, whereas malloc may keep a whole model's results.
Tensor tensor_in_slab(DType dtype, const Shape& shape) {
  const SlabScope scope;
  const std::shared_ptr<std::byte> block = allocate_weights(bytes_of(dtype, shape));
  return {dtype, shape, block.get(), block};
}

// Bias correction: adds to each row's offset what rounding takes from that output on average.
// `rows` is a strip of the weight from row `first` on, and `means` has each input channel's mean.
// A grouped convolution's outputs each read one of `groups` runs of channels.
void add_mean_errors(const Context& context, const std::vector<float>& means, int64_t groups,
                     int64_t first, const Tensor& rows, const QTensor& rounded,
                     std::vector<double>& offsets) {
  const int64_t channels = std::ssize(means) / groups;
  const int64_t size = rows.shape()[1];
  const int64_t taps = size / channels;
  const Tensor kept = dequantize(context, rounded);
  for_each_index(context.pool, rows.shape()[0], size, [&](int64_t row) {
    const float* mean = &means[(first + row) / (std::ssize(offsets) / groups) * channels];
    for (int64_t at = row * size; at < (row + 1) * size; ++mean) {
      for (const int64_t next_channel = at + taps; at < next_channel; ++at) {
        offsets[first + row] += (rows.data<float>()[at] - kept.data<float>()[at]) * *mean;
      }
    }
  });
}

// What the layers that read one tensor have learnt from its samples.
struct Learnt {
  Smoothing smoothing = {};
  Rotation rotation = {};
  // For bias correction: of the inputs, after those two. Empty if there is none.
  std::vector<float> means = {};
  // The same for the samples' errors, each if there are any.
  std::vector<float> input_error_means = {};
  std::vector<float> residual_error_means = {};
};

// Adds to each row's offset what the layers before have taken from that output on average.
void add_inherited_errors(const Learnt& learnt, int64_t first, const Tensor& rows,
                          std::vector<double>& offsets) {
  const std::vector<float>& means = learnt.input_error_means;
  for (int64_t row = 0; row < rows.shape()[0] && !means.empty(); ++row) {
    const std::vector<float>& residual = learnt.residual_error_means;
    offsets[first + row] +=
        std::inner_product(means.begin(), means.end(), rows.data<float>() + row * rows.shape()[1],
                           residual.empty() ? 0.0 : residual[first + row]);
  }
}

// `rows` are the layer's from `first` on.
QTensor round_strip(const Context& context, const LayerJob& job, const ScaleSettings& settings,
                    const Gptq* gptq, int64_t first, const Tensor& rows) {
  // A head that is also a table must keep its values, and so makes up for no other layer.
  const std::optional<int64_t> place = job.layer.table ? std::nullopt : std::optional(first);
  const auto round_to = [&](const Quantization& scales) {
    return gptq != nullptr ? gptq->round(context, rows, scales, place)
                           : quantize(context, rows, scales);
  };
  if (const Format& format = *job.rule.weight_format; format.blocks != nullptr) {
    const std::vector importance = gptq != nullptr ? gptq->importance() : std::vector<float>();
    BlockParts parts = BlockScales(context, rows, format, importance).rounded(settings.factor);
    parts.codes = round_to(quantization_of(parts)).codes();
    return parts.joined();
  }
  const std::span least = job.least_scales;
  return round_to(choose_scales(context, rows, settings,
                                least.empty() ? least : least.subspan(first, rows.shape()[0])));
}

// Rows depend on each other only within kTrellisOutputs, so the strips' size changes no byte.
QuantizedLayer quantize_layer(const Context& context, const Graph& graph, const LayerJob& job,
                              const Learnt& learnt, const Gptq* gptq) {
  const Smoothing& smoothing = learnt.smoothing;
  const Format& format = *job.rule.weight_format;
  const Node& node = graph.nodes[job.layer.node];
  const WeightRows weight = job.layer.rows(graph);
  const int64_t size = weight.row_size();
  const Grouping grouping({weight.count(), size},
                          {0, job.rule.tile_size > 0 ? job.rule.tile_size : size});
  Tensor storage = tensor_in_slab(DType::kUInt8, {format.bytes_for(grouping.shape().count())});
  Tensor scale = format.blocks != nullptr
                     ? Tensor()
                     : tensor_in_slab(format.scale_dtype, grouping.parameter_shape());
  Tensor zero_point(format.unpacked, grouping.parameter_shape());
  bool has_zero_points = false;
  const bool corrects_bias = !learnt.means.empty() && node.op != "ConvTranspose";
  std::vector<double> offsets(weight.count());
  std::vector<double> unused(weight.count());
  const auto transform = [&](Tensor& rows, double* own_offsets) {
    smooth_weight(learnt.smoothing, rows, own_offsets);
    rows = rotated_weight(context, learnt.rotation, rows);
  };
  ScaleSettings settings{job.rule};
  if (format.has_tensor_scale) {
    weight.for_each_strip(context.pool, [&](int64_t, Tensor& rows) {
      transform(rows, unused.data());
      const Interval range = extremes(context.kernels, std::span(rows.data<float>(), rows.count()));
      settings.tensor_bound = std::max({settings.tensor_bound.value_or(0), range.high, -range.low});
    });
  }
  if (gptq != nullptr) {
    Tensor rows = weight.sample(context.pool, kSearchedRows);
    transform(rows, unused.data());
    settings.factor = search_scale_factor(context, *gptq, rows, settings);
  }
  float tensor_scale = 1;
  weight.for_each_strip(context.pool, [&](int64_t first, Tensor& rows) {
    transform(rows, &offsets[first]);
    const QTensor strip = round_strip(context, job, settings, gptq, first, rows);
    if (corrects_bias) {
      add_mean_errors(context, learnt.means, node.attributes.integer("group", 1), first, rows,
                      strip, offsets);
      add_inherited_errors(learnt, first, rows, offsets);
    }
    tensor_scale = strip.tensor_scale();
    const auto put = [](const Tensor& part, std::byte* to) {
      std::copy_n(part.data(), part.bytes(), to);
    };
    const int64_t group = first * zero_point.shape()[1];
    put(strip.storage(), storage.data() + format.bytes_for(first * size));
    if (scale) {
      put(strip.scale(), scale.data() + group * size_of(scale.dtype()));
      put(strip.zero_point(), zero_point.data() + group * size_of(zero_point.dtype()));
    }
    has_zero_points |= strip.has_nonzero_zero_point();
  });
  QuantizedLayer result{.smoothing = smoothing, .rotation = learnt.rotation};
  result.weight = std::make_shared<QTensor>(
      Quantization::as_stored(format, grouping, scale, has_zero_points ? zero_point : Tensor(),
                              tensor_scale),
      storage);
  if (!smoothing.gain.empty() || !smoothing.shift.empty()) {
    result.cures.emplace_back("smooth");
  }
  if (learnt.rotation) {
    result.cures.emplace_back("rotate");
  }
  if (corrects_bias || !smoothing.shift.empty()) {
    result.offsets = std::move(offsets);
    result.cures.emplace_back("bias");
  }
  if (gptq != nullptr) {
    result.cures.emplace_back("gptq");
  }
  return result;
}

// Leaves the samples as the quantized layers will see them, less their means if those are learnt.
Learnt learn(const Context& context, const Graph& graph, std::span<LayerJob* const> jobs,
             LayerSamples& samples, const Cures& cures) {
  // A static range is observed on the model as it is, so a static layer's input is not smoothed.
  std::vector<WeightRows> weights;
  bool have_biases = true;
  for (const LayerJob* job : jobs) {
    if (job->layer.op != "conv" && !job->rule.act_static_scale) {
      weights.push_back(job->layer.rows(graph));
    }
    have_biases = have_biases && job->layer.bias_node;
  }
  Learnt learnt;
  Tensor& inputs = samples.inputs;
  if (jobs.front()->rule.rotate.value_or(false)) {
    learnt.rotation = choose_rotation(context, cures.smoothing ? inputs : Tensor(), weights);
    inputs = rotated_inputs(context, learnt.rotation, inputs);
    samples.input_errors = rotated_inputs(context, learnt.rotation, samples.input_errors);
  } else if (inputs && cures.smoothing && weights.size() == jobs.size()) {
    learnt.smoothing = choose_smoothing(context, inputs, weights, jobs.front()->rule);
    smooth_inputs(learnt.smoothing, inputs);
    if (samples.input_errors) {
      smooth_inputs({{}, learnt.smoothing.gain}, samples.input_errors);
    }
  }
  // Beside a rotation, a new bias would cost more bits than it is worth.
  if (!inputs || !cures.bias_correction || (learnt.rotation && !have_biases)) {
    return learnt;
  }
  if (learnt.smoothing.shift.empty() || samples.input_errors) {
    // Bias correction makes up for the inputs' means, so GPTQ gets inputs without them.
    learnt.means = column_means(inputs);
    smooth_inputs({learnt.means, {}}, inputs);
  }
  if (samples.input_errors) {
    learnt.input_error_means = column_means(samples.input_errors);
  }
  if (samples.residual_errors) {
    learnt.residual_error_means = column_means(samples.residual_errors);
  }
  return learnt;
}

}  // namespace

bool takes_gptq(const LayerJob& job, const Cures& cures) {
  return job.layer.op == "linear" &&
         (job.rule.weight_format->is_packed() ? cures.feedback_for_int4 : cures.feedback_for_int8);
}

void quantize_layers(const Context& context, const Graph& graph, std::span<LayerJob* const> jobs,
                     LayerSamples samples, const Cures& cures) {
  if (samples.inputs.count() == 0 || samples.inputs.shape()[0] < kFewestSamples) {
    samples = {};
  }
  const Learnt learnt = learn(context, graph, jobs, samples, cures);
  int64_t outputs = 0;
  for (const LayerJob* job : jobs) {
    outputs += samples.inputs && takes_gptq(*job, cures) ? job->layer.shape[1] : 0;
  }
  const std::unique_ptr<const Gptq> gptq =
      outputs > 0 ? std::make_unique<Gptq>(context, std::move(samples), outputs) : nullptr;
  for (LayerJob* job : jobs) {
    job->result = std::make_shared<QuantizedLayer>(quantize_layer(
        context, graph, *job, learnt, takes_gptq(*job, cures) ? gptq.get() : nullptr));
  }
}

}  // namespace samebits
