// Turns a layer's input and its weight by one rotation, which leaves their product as it was:
//
//   x W' = hadamard(x * gain) hadamard(W / gain)'
//
// Afterwards both are about normally distributed in every row, so one scale serves a whole row.
#pragma once
#include "samebits/ops/context.h"
#include "samebits/quantize/weight_rows.h"

namespace samebits {

struct Rotation {
  explicit operator bool() const { return !gain.empty(); }

  // Each has an element for each channel, or is empty if there is no rotation. `gain` has random
  // signs, and `signs` has the factor that keeps a row's norm.
  std::vector<float> gain;
  std::vector<float> signs;
};

// One rotation for all the layers that read `inputs`, which is [samples, channels] or absent.
Rotation choose_rotation(const Context& context, const Tensor& inputs,
                         std::span<const WeightRows> weights);

// Each takes rows of channels, and returns new ones; or the same, if there is no rotation.
Tensor rotated_inputs(const Context& context, const Rotation& rotation, const Tensor& inputs);
Tensor rotated_weight(const Context& context, const Rotation& rotation, const Tensor& rows);

}  // namespace samebits
