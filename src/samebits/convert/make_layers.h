// The three ways to a StoredLayer. Each throws ValueError for a weight that it cannot store.
#pragma once
#include "samebits/convert/stored_layer.h"
#include "samebits/quantize/quantized_layer.h"

namespace samebits {

struct FloatLayer {
  std::string origin;
  Rule rule;
  // float32, with a StoredLayer's shape.
  Tensor weight;
  // For a rule with act_static_scale.
  Tensor act_range = {};
  bool has_bias = false;
  // Whether the result is also read as a table.
  bool is_table = false;
};

// Layers that give the bytes of training's forward pass. The weight's rows are those of a stack of
// `matrices`, each of which becomes a layer.
std::vector<StoredLayer> freeze_layers(const Context& context, const FloatLayer& source,
                                       int64_t matrices = 1);

// Quantizes layers that read the same input as the quantizer does, with its cures. They have one
// rule.
std::vector<StoredLayer> cure_layers(const Context& context, std::span<const FloatLayer> sources,
                                     LayerSamples samples, const Cures& cures);

// Keeps integer codes that another tool has chosen. They have one scale, or one for each output.
StoredLayer adopt_layer(const std::string& origin, const Rule& rule, const QTensor& weight);

}  // namespace samebits
