// Computes what a quantized layer stores: its weight, and the cures that go with it.
#pragma once
#include "samebits/quantize/gptq.h"
#include "samebits/quantize/layers.h"
#include "samebits/quantize/rotation.h"
#include "samebits/quantize/smoothing.h"

namespace samebits {

// A cure lowers a layer's error, by what it learns from samples of the layer's input.
struct Cures {
  bool smoothing = true;
  bool bias_correction = true;
  // GPTQ, for int4 and all other codes narrower than a byte, and for int8, which gains little.
  bool feedback_for_int4 = true;
  bool feedback_for_int8 = false;
};

struct QuantizedLayer {
  // Has a row for each output, in tiles; without a rule's tile_size, a tile is a whole row.
  std::shared_ptr<const QTensor> weight = {};
  // What is added to each output's bias; may be empty.
  std::vector<double> offsets = {};
  Smoothing smoothing = {};
  // The names of the cures that were applied.
  std::vector<std::string> cures = {};
  // It takes the place of smoothing.
  Rotation rotation = {};
};

struct LayerJob {
  const Layer& layer;
  const Rule& rule;
  // For a static convolution: each row's scale below which its bias would not fit in int32.
  std::vector<float> least_scales = {};
  // Null while the layer is in float. Layers may share a result, as a table and its tied head do.
  std::shared_ptr<const QuantizedLayer> result = {};
};

bool takes_gptq(const LayerJob& job, const Cures& cures);

// Sets the results of layers that read the same tensor, and that all or none are rotated. Only a
// single layer's samples may have residual errors. Throws ValueError for a weight that cannot be
// quantized.
void quantize_layers(const Context& context, const Graph& graph, std::span<LayerJob* const> jobs,
                     LayerSamples samples, const Cures& cures);

}  // namespace samebits
