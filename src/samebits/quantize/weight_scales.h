// Chooses the scales and zero points of a layer's weight, one strip of its rows at a time.
#pragma once
#include "samebits/calib/rule.h"
#include "samebits/quantize/gptq.h"

namespace samebits {

struct ScaleSettings {
  const Rule& rule;
  // The largest magnitude in the whole weight, if its format has a tensor scale.
  std::optional<float> tensor_bound = {};
  // Multiplies every scale, unless the format's owner prescribes them.
  float factor = 1;
};

// The parameters have the shape [rows, tiles] and the dtypes in which they are stored. A searched
// scale may be negative, which lets a weight of either sign use the lowest code. `least_scales` is
// empty, or has a lower bound for each row. Throws ValueError if a scale does not fit its dtype.
Quantization choose_scales(const Context& context, const Tensor& rows,
                           const ScaleSettings& settings, std::span<const float> least_scales = {});

// The factor with which GPTQ loses least on some of a weight's rows. Making up for errors widens
// the weights, whereas few bits favour clipping them.
float search_scale_factor(const Context& context, const Gptq& gptq, const Tensor& rows,
                          const ScaleSettings& settings);

}  // namespace samebits
