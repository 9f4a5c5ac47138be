// What each layer of a quantized model loses, and how much of that reaches the outputs.
//
// A layer's quantized counterpart is run on the input that the layer has in the float model. The
// result then replaces the layer's output in the float model, where all else stays exact.
#pragma once
#include <optional>
#include <span>

#include "samebits/ops/context.h"
#include "samebits/quantize/differences.h"
#include "samebits/quantize/layers.h"
#include "samebits/runtime/feeds.h"

namespace samebits {

struct LayerError {
  Layer layer;
  // As in Counterpart. Empty if the layer has no counterpart, and then nothing below is known.
  std::string weights = {};
  std::string activations = {};
  int64_t bytes = 0;
  // Between the outputs of the layer and of its counterpart.
  Difference own = {};
  // 1 - cosine, in the model's output where that is largest; nothing unless the layer is traced.
  std::optional<double> effect = {};
  // The ratio of the largest to the median of the input channels' peaks, and the largest's channel.
  double input_outlier = 1;
  int64_t outlier_channel = 0;
  // The ratio of the largest weight to the weights' root mean square.
  double weight_outlier = 1;
  // How many times the samples use each weight.
  int64_t uses = 0;
};

// The indices of the layers whose errors are traced to the outputs, or nothing for all. Each of
// them costs a run of the whole float model.
using TracedLayers = std::optional<std::vector<size_t>>;

std::vector<LayerError> measure_layers(const Context& context, Graph floats, const Graph& quantized,
                                       std::span<const Feeds> samples,
                                       const std::vector<std::string>& outputs,
                                       const TracedLayers& traced);

}  // namespace samebits
