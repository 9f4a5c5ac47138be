#include "samebits/quantize/quantized_layer.h"

#include <algorithm>
#include <cmath>

#include "samebits/base/slabs.h"
#include "samebits/calib/calibrate.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"
#include "samebits/quantize/gptq.h"

namespace samebits {

namespace {

// With fewer rows than this, means and peaks are mostly chance.
constexpr int64_t kFewestSamples = 32;
// The search puts a group's extreme weight at this many places around the lowest code.
constexpr int kPlaces = 13;
constexpr double kFarthestPlace = 1.2;
constexpr float kPlaceStep = 0.2F;
constexpr float kSmallestHalf = 0x1p-24F;

// Each candidate scale is refitted by least squares, and the one with the least error is kept.
float searched_scale(const Kernels& kernels, const Format& format, std::span<const float> group) {
  // The kernel counts codes from 0 to `top`, and `middle` stands for the value 0.
  const auto top = static_cast<float>(format.highest - format.lowest);
  const float middle = (top + 1) / 2;
  const auto first_place = static_cast<float>(middle - kFarthestPlace);
  const float extreme = *std::max_element(
      group.begin(), group.end(), [](float a, float b) { return std::abs(a) < std::abs(b); });
  if (std::abs(extreme) < kSmallestHalf) {
    return kSmallestHalf;
  }
  const auto count = static_cast<float>(group.size());
  float best = 0;
  float least = INFINITY;
  for (int place = 0; place < kPlaces; ++place) {
    const float scale = -extreme / (first_place + kPlaceStep * static_cast<float>(place));
    const GridFit fit =
        kernels.fit_grid(group.data(), std::ssize(group), {scale, -middle * scale, 1 / scale, top});
    const float squares = fit.code_squares - 2 * middle * fit.codes + middle * middle * count;
    const float products = fit.products - middle * fit.errors;
    const float error = fit.error_squares - products * products / squares;
    if (place == 0 || error < least) {
      least = error;
      best = scale + products / squares;
    }
  }
  return best;
}

// Chooses the scales and zero points of a weight's rows.
//
// The parameters have the shape [rows, tiles] and the dtypes in which they are stored. A searched
// scale may be negative, which lets a weight of either sign use the lowest code. `least_scales` is
// empty, or has a lower bound for each row. Throws ValueError if a scale does not fit its dtype.
Quantization choose_scales(const Context& context, const Tensor& rows, const Rule& rule,
                           std::span<const float> least_scales) {
  const Format& format = *rule.weight_format;
  const bool is_searched = format.group_size > 0 && rule.weight_method == CalibrationMethod("mse");
  const int64_t tile_size = rule.tile_size > 0 ? rule.tile_size : rows.shape()[1];
  const QTensor calibrated = quantize(context, rows, format, {0, tile_size},
                                      is_searched ? "absmax" : rule.weight_method.text());
  Tensor exact = calibrated.scale().clone();
  auto* scales = exact.data<float>();
  for_each_index(context.pool, is_searched ? exact.count() : 0, tile_size, [&](int64_t at) {
    const GroupElements group = calibrated.grouping().elements_of(at);
    scales[at] = searched_scale(context.kernels, format,
                                std::span(rows.data<float>() + group.first, group.run_length));
  });
  std::transform(least_scales.begin(), least_scales.end(), scales, scales,
                 [](float least, float scale) { return std::max(scale, least); });
  const Tensor rounded =
      cast(context.pool, cast(context.pool, exact, format.scale_dtype), DType::kFloat32);
  for (int64_t at = 0; at < exact.count(); ++at) {
    if (!std::isfinite(rounded.data<float>()[at])) {
      throw ValueError("a scale of ", scales[at], " is beyond ", format.scale_dtype);
    }
    scales[at] = rounded.data<float>()[at] == 0 ? kSmallestHalf : scales[at];
  }
  return Quantization::as_stored(format, calibrated.grouping(),
                                 cast(context.pool, exact, format.scale_dtype),
                                 cast(context.pool, calibrated.zero_point(), format.unpacked));
}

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
  weight.for_each_strip(context.pool, [&](int64_t first, Tensor& rows) {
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
  if (has_samples && cures.smoothing && smoothable.size() == jobs.size()) {
    smoothing = choose_smoothing(context, inputs, smoothable, jobs.front()->rule);
    smooth_inputs(smoothing, inputs);
  }
  // Bias correction makes up for the inputs' means, so GPTQ gets inputs without them.
  std::vector<float> means;
  if (has_samples && cures.bias_correction && smoothing.shift.empty()) {
    means = column_means(inputs);
    smooth_inputs({means, {}}, inputs);
  }
  std::unique_ptr<Gptq> gptq;
  for (LayerJob* job : jobs) {
    const bool takes_gptq =
        has_samples && job->layer.op == "linear" &&
        (job->rule.weight_format->is_packed() ? cures.feedback_for_int4 : cures.feedback_for_int8);
    if (takes_gptq && !gptq) {
      gptq = std::make_unique<Gptq>(context, inputs);
    }
    job->result = std::make_shared<QuantizedLayer>(
        quantize_layer(context, graph, *job, smoothing, means, takes_gptq ? gptq.get() : nullptr));
  }
}

}  // namespace samebits
