#include "samebits/quantize/quantized_layer.h"

#include <algorithm>
#include <cmath>

#include "samebits/calib/greedy_search.h"
#include "samebits/ops/strided.h"
#include "samebits/quantize/error_feedback.h"

namespace samebits {

namespace {

// With fewer rows than this, means and peaks are mostly chance.
constexpr int64_t kFewestSamples = 32;

Tensor rows_of(const Context& context, const LayerJob& job) {
  const bool has_inputs_first = job.node.op == "MatMul" || job.node.op == "ConvTranspose";
  const Tensor rows = has_inputs_first ? swap_first_axes(context, job.weight) : job.weight;
  return rows.reshaped({rows.shape()[0], rows.shape().count(1, rows.rank())});
}

void correct_bias(const Context& context, const LayerJob& job, const Tensor& rows,
                  const std::vector<float>& means, QuantizedLayer& result) {
  const int64_t groups = job.node.attributes.integer("group", 1);
  const int64_t group_inputs = std::ssize(means) / groups;
  const int64_t group_outputs = rows.shape()[0] / groups;
  const int64_t taps = rows.shape()[1] / group_inputs;
  const std::vector<double> errors =
      mean_errors(context, rows, result.codes, result.grids, [&](int64_t row, int64_t column) {
        return means[groups == 1 && taps == 1 ? column
                                              : row / group_outputs * group_inputs + column / taps];
      });
  result.offsets.resize(errors.size());
  std::transform(errors.begin(), errors.end(), result.offsets.begin(), result.offsets.begin(),
                 std::plus<>());
}

Tensor packed(const Tensor& codes) {
  Tensor nibbles(DType::kInt8, {codes.count() / 2});
  pack_codes(codes.data<uint8_t>(), codes.count(), 4, nibbles.data<uint8_t>());
  return nibbles;
}

bool takes_feedback(const LayerJob& job, const Cures& cures) {
  return job.layer.op == "linear" &&
         (job.choice.weight_bits == 4 ? cures.feedback_for_int4 : cures.feedback_for_int8);
}

// A static range is observed on the model as it is, so it leaves no room for smoothing.
Smoothing smoothing_for(const Kernels& kernels, std::span<const LayerJob> jobs,
                        const Tensor& inputs) {
  std::vector<Tensor> weights;
  for (const LayerJob& job : jobs) {
    if (job.layer.op != "linear" || job.choice.activations == Activations::kStatic) {
      return {};
    }
    weights.push_back(job.weight);
  }
  return choose_smoothing(kernels, inputs, weights, jobs.front().choice);
}

}  // namespace

Tensor swap_first_axes(const Context& context, const Tensor& weight) {
  Shape order{1, 0};
  for (int axis = 2; axis < weight.rank(); ++axis) {
    order.push_back(axis);
  }
  Tensor swapped(weight.dtype(), permuted(weight.shape(), order));
  transpose(context.pool, weight, order, swapped);
  return swapped;
}

std::vector<QuantizedLayer> quantize_layers(const Context& context, std::span<const LayerJob> jobs,
                                            Tensor inputs, const Cures& cures) {
  const bool has_samples = inputs.count() > 0 && inputs.shape()[0] >= kFewestSamples;
  const Smoothing smoothing =
      has_samples && cures.smoothing ? smoothing_for(context.kernels, jobs, inputs) : Smoothing();
  std::vector<float> means;
  if (has_samples) {
    smooth_inputs(smoothing, inputs);
  }
  // What is left of the means is then the bias's to correct, and not the rounding's.
  if (has_samples && cures.bias_correction && smoothing.shift.empty()) {
    means = column_means(inputs);
    smooth_inputs({means, {}}, inputs);
  }
  std::optional<ErrorFeedback> feedback;
  std::vector<QuantizedLayer> results;
  for (const LayerJob& job : jobs) {
    Tensor rows = rows_of(context, job);
    const std::vector<double> offsets = smooth_weight(smoothing, rows);
    QuantizedLayer& result = results.emplace_back(
        QuantizedLayer{{}, choose_grids(context, rows, job.choice), {}, smoothing});
    if (!smoothing.shift.empty()) {
      result.offsets = offsets;
    }
    for (size_t output = 0; output < job.least_scales.size(); ++output) {
      float& scale =
          result.grids.scale.data<float>()[static_cast<int64_t>(output) % rows.shape()[0]];
      scale = std::max(scale, job.least_scales[output]);
    }
    result.has_feedback = has_samples && takes_feedback(job, cures);
    if (result.has_feedback && !feedback) {
      feedback.emplace(context, inputs);
    }
    result.codes = result.has_feedback ? feedback->codes(context, rows, result.grids)
                                       : nearest_codes(context, rows, result.grids);
    if (!means.empty() && job.node.op != "ConvTranspose") {
      correct_bias(context, job, rows, means, result);
    }
    if (result.is_nibbles()) {
      result.codes = packed(result.codes);
    }
  }
  return results;
}

std::string obstacle_in(const Context& context, const Layer& layer, const Tensor& weight) {
  const std::span values(weight.data<float>(), weight.count());
  if (std::isnan(extremes(context.kernels, values).low)) {
    return "it holds NaN or infinity";
  }
  if (layer.op != "embedding") {
    return "";
  }
  // So it is with a table of masks, where a few huge entries hide the rest.
  int64_t kept = 0;
  for (int64_t first = 0; first < weight.count(); first += weight.shape()[1]) {
    const std::span row = values.subspan(first, weight.shape()[1]);
    const Interval range = extremes(context.kernels, row);
    const float half_step = std::max(range.high, -range.low) / UINT8_MAX;
    kept += std::count_if(row.begin(), row.end(), [=](float x) { return std::abs(x) > half_step; });
  }
  const bool loses_most =
      2 * kept < weight.count() - std::count(values.begin(), values.end(), 0.0F);
  return loses_most ? "most of its values would round to 0 beside their rows' largest" : "";
}

}  // namespace samebits
