// Computes what a quantized layer stores: its codes, and the cures that go with them.
#pragma once
#include "samebits/quantize/smoothing.h"
#include "samebits/quantize/weights.h"

namespace samebits {

// Each needs samples of the layer's input.
struct Cures {
  bool smoothing = true;
  bool bias_correction = true;
  // GPTQ, for int4 weights and for int8 ones.
  bool feedback_for_int4 = true;
  bool feedback_for_int8 = false;
};

struct QuantizedLayer {
  bool is_nibbles() const { return grids.type->bits == 4; }

  // With a row for each output; int4 codes are packed.
  Tensor codes;
  WeightGrids grids;
  // What the bias gains, for each output, or nothing.
  std::vector<double> offsets = {};
  Smoothing smoothing = {};
  bool has_feedback = false;
};

struct LayerJob {
  const Layer& layer;
  const LayerChoice& choice;
  const Node& node;
  // As the node takes it.
  Tensor weight;
  // For a static convolution, by output: the scales below which its bias would not fit in int32.
  std::vector<float> least_scales = {};
};

// For layers that read one tensor. `inputs` holds samples of it, as [samples, channels], or is
// absent. Throws ValueError for a weight that cannot be quantized.
std::vector<QuantizedLayer> quantize_layers(const Context& context, std::span<const LayerJob> jobs,
                                            Tensor inputs, const Cures& cures);

// Why the weight had better stay in float; empty if there is no reason.
std::string obstacle_in(const Context& context, const Layer& layer, const Tensor& weight);

// A weight with its first two axes exchanged.
Tensor swap_first_axes(const Context& context, const Tensor& weight);

}  // namespace samebits
