// Moves a linear layer's activation outliers into its weights and bias (SmoothQuant, with a shift):
//
//   x W = ((x - shift) * gain) (W / gain) + shift W
#pragma once
#include "samebits/quantize/layers.h"

namespace samebits {

struct Smoothing {
  // Each has an element for each input, or none.
  std::vector<float> shift;
  std::vector<float> gain;
};

// Of each column of [samples, columns].
std::vector<float> column_means(const Tensor& inputs);

// For the layers, with weights of [in, out], that read `inputs`. It tries several strengths on a
// model of the rounding noise, and leaves alone what gains little.
Smoothing choose_smoothing(const Kernels& kernels, const Tensor& inputs,
                           std::span<const Tensor> weights, const LayerChoice& choice);

void smooth_inputs(const Smoothing& smoothing, Tensor& inputs);
// `rows` is [out, in]. Returns what the bias must gain.
std::vector<double> smooth_weight(const Smoothing& smoothing, Tensor& rows);

}  // namespace samebits
