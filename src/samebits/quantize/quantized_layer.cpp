#include "samebits/quantize/quantized_layer.h"

#include "samebits/base/slabs.h"
#include "samebits/ops/quantize.h"
#include "samebits/quantize/gptq.h"
#include "samebits/quantize/scales.h"

namespace samebits {

namespace {

// With fewer rows than this, means and peaks are mostly chance.
constexpr int64_t kFewestSamples = 32;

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
  context.pool.for_ranges(rows.shape()[0], size, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* mean = &means[(first + row) / (std::ssize(offsets) / groups) * channels];
      for (int64_t at = row * size; at < (row + 1) * size; ++mean) {
        for (const int64_t next_channel = at + taps; at < next_channel; ++at) {
          offsets[first + row] += (rows.data<float>()[at] - kept.data<float>()[at]) * *mean;
        }
      }
    }
  });
}

// Rows do not depend on each other, so quantizing them strip by strip changes no byte.
QuantizedLayer quantize_layer(const Context& context, const Graph& graph, const LayerJob& job,
                              const Smoothing& smoothing, const std::vector<float>& means,
                              const Gptq* gptq) {
  const Format& format = *job.rule.weight_format;
  const Node& node = graph.nodes[job.layer.node];
  const WeightRows weight = job.layer.rows(graph);
  const int64_t size = weight.row_size();
  const Grouping grouping({weight.count(), size},
                          {0, job.rule.tile_size > 0 ? job.rule.tile_size : size});
  Tensor storage = tensor_in_slab(DType::kUInt8, {format.bytes_for(grouping.shape().count())});
  Tensor scale = tensor_in_slab(format.scale_dtype, grouping.parameter_shape());
  Tensor zero_point(format.unpacked, grouping.parameter_shape());
  bool has_zero_points = false;
  const bool corrects_bias = !means.empty() && node.op != "ConvTranspose";
  std::vector<double> offsets(weight.count());
  weight.for_each_strip(context.pool, [&](int64_t first, Tensor rows) {
    smooth_weight(smoothing, rows, &offsets[first]);
    const std::span least = job.least_scales;
    const Quantization scales = choose_scales(
        context, rows, job.rule, least.empty() ? least : least.subspan(first, rows.shape()[0]));
    const QTensor strip =
        gptq != nullptr ? gptq->round(context, rows, scales) : quantize(context, rows, scales);
    if (corrects_bias) {
      add_mean_errors(context, means, node.attributes.integer("group", 1), first, rows, strip,
                      offsets);
    }
    const auto put = [](const Tensor& part, std::byte* to) {
      std::copy_n(part.data(), part.bytes(), to);
    };
    const int64_t group = first * scale.shape()[1];
    put(strip.storage(), storage.data() + format.bytes_for(first * size));
    put(strip.scale(), scale.data() + group * size_of(scale.dtype()));
    put(strip.zero_point(), zero_point.data() + group * size_of(zero_point.dtype()));
    has_zero_points |= strip.has_nonzero_zero_point();
  });
  QuantizedLayer result{.smoothing = smoothing};
  result.weight = std::make_shared<QTensor>(
      Quantization::as_stored(format, grouping, scale, has_zero_points ? zero_point : Tensor()),
      storage);
  if (!smoothing.gain.empty() || !smoothing.shift.empty()) {
    result.cures.emplace_back("smooth");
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

}  // namespace

void quantize_layers(const Context& context, const Graph& graph, std::span<LayerJob* const> jobs,
                     Tensor inputs, const Cures& cures) {
  const bool has_samples = inputs.count() > 0 && inputs.shape()[0] >= kFewestSamples;
  // A static range is observed on the model as it is, so a static layer's input is not smoothed.
  std::vector<WeightRows> smoothable;
  for (const LayerJob* job : jobs) {
    if (job->layer.op == "linear" && !job->rule.act_static_scale) {
      smoothable.push_back(job->layer.rows(graph));
    }
  }
  Smoothing smoothing;
  if (has_samples && cures.smooth && smoothable.size() == jobs.size()) {
    smoothing = choose_smoothing(context, inputs, smoothable, jobs.front()->rule);
    smooth_inputs(smoothing, inputs);
  }
  // Bias correction makes up for the inputs' means, so GPTQ gets inputs without them.
  std::vector<float> means;
  if (has_samples && cures.bias && smoothing.shift.empty()) {
    means = column_means(inputs);
    smooth_inputs({means, {}}, inputs);
  }
  std::unique_ptr<Gptq> gptq;
  for (LayerJob* job : jobs) {
    const bool takes_gptq =
        has_samples && job->layer.op == "linear" &&
        (job->rule.weight_format->is_packed() ? cures.gptq : cures.gptq_for_int8);
    if (takes_gptq && !gptq) {
      gptq = std::make_unique<Gptq>(context, inputs);
    }
    job->result = std::make_shared<QuantizedLayer>(
        quantize_layer(context, graph, *job, smoothing, means, takes_gptq ? gptq.get() : nullptr));
  }
}

}  // namespace samebits
