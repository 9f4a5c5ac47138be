// Chooses the scales and zero points of a weight.
#pragma once
#include "samebits/calib/calibrate.h"
#include "samebits/calib/rule.h"

namespace samebits {

// The parameters have the shape [rows, tiles] and the dtypes in which they are stored. A searched
// scale may be negative, which lets a weight of either sign use the lowest code. `least_scales` is
// empty, or has a lower bound for each row. Throws ValueError if a scale does not fit its dtype.
Quantization choose_scales(const Context& context, const Tensor& rows, const Rule& rule,
                           std::span<const float> least_scales);

}  // namespace samebits
