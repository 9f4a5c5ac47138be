// Moves a linear layer's activation outliers into its weights and bias (SmoothQuant, with a shift):
//
//   x W = ((x - shift) * gain) (W / gain) + shift W
#pragma once
#include "samebits/quantize/layers.h"

namespace samebits {

struct Smoothing {
  // Each has an element for each input channel, or is empty if that step is left out.
  std::vector<float> shift;
  std::vector<float> gain;
};

// Each row's sum of squares, over that of the median row that is not zero. A language model's first
// token can have a million.
std::vector<double> relative_energies(const Tensor& rows);
// The mean of each column of [samples, columns], without the few samples that dwarf the others.
std::vector<float> column_means(const Tensor& inputs);

// Chooses one smoothing for all the layers that read `inputs`. It tries several strengths on a
// model of the rounding noise, and leaves out a step that gains little.
Smoothing choose_smoothing(const Context& context, const Tensor& inputs,
                           std::span<const WeightRows> weights, const Rule& rule);

void smooth_inputs(const Smoothing& smoothing, Tensor& inputs);
// Replaces `rows`, which is [out, in], and adds shift W to `offsets`, which the bias must gain.
void smooth_weight(const Smoothing& smoothing, Tensor& rows, double* offsets);

}  // namespace samebits
