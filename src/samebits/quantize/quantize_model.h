// Rewrites a float model with int8 weights. It needs no data: activations get a scale for each
// token when the model runs.
#pragma once
#include <filesystem>
#include <string>
#include <vector>

#include "samebits/ops/context.h"
#include "samebits/tensor/shape.h"

namespace samebits {

struct LayerReport {
  std::string name;
  std::string op;  // linear or embedding
  Shape shape;
  // For a quantized linear layer.
  RowScaling scaling;
  // Why the weight stays in float; empty if it is quantized.
  std::string float_reason;
};

struct QuantizeReport {
  int64_t input_bytes = 0;
  int64_t output_bytes = 0;
  std::vector<LayerReport> layers;
};

// Throws ModelError, and writes nothing, if there is nothing to quantize.
QuantizeReport quantize_model(const Context& context, const std::filesystem::path& source,
                              const std::filesystem::path& output);

}  // namespace samebits
