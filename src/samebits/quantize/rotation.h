// Turns a layer's input and its weight by one rotation, which leaves their product as it was:
//
//   x W' = hadamard(x * gain) hadamard(W / gain)'
//
// Afterwards both are about normally distributed in every row, so one scale serves a whole row.
#pragma once
#include "samebits/ops/hadamard.h"
#include "samebits/quantize/weight_rows.h"

namespace samebits {

// One rotation for all the layers that read `inputs`, which is [samples, channels] or absent.
Rotation choose_rotation(const Context& context, const Tensor& inputs,
                         std::span<const WeightRows> weights);

}  // namespace samebits
