// What each layer of a quantized model loses, and how much of that reaches the outputs.
//
// A layer's counterpart is run on the float model's own input to it. Its result is then put into
// the float model, with everything else left exact.
#pragma once
#include <span>

#include "samebits/ops/context.h"
#include "samebits/quantize/differences.h"
#include "samebits/quantize/layers.h"
#include "samebits/runtime/feeds.h"

namespace samebits {

struct LayerError {
  Layer layer;
  // Empty if the quantized model has no counterpart; nothing else is known then.
  std::string weights = {};
  std::string activations = {};
  int64_t bytes = 0;
  Difference own = {};
  // 1 - cosine, in the output where that is largest.
  double effect = 0;
  // The peak of the input's largest channel over that of its median one, and that channel.
  double input_outlier = 1;
  int64_t outlier_channel = 0;
  // The largest weight over the weights' root mean square.
  double weight_outlier = 1;
  // How many times the samples use each weight.
  int64_t uses = 0;
};

std::vector<LayerError> measure_layers(const Context& context, Graph floats, Graph quantized,
                                       std::span<const Feeds> samples,
                                       const std::vector<std::string>& outputs);

}  // namespace samebits
