// From a float weight, with a row for each output, to codes.
#pragma once
#include "samebits/ops/context.h"
#include "samebits/quantize/layers.h"

namespace samebits {

// A scale and a zero point for each tile of each row. An int4 scale is a float16 value, and may be
// negative, which lets either sign use the code -8.
struct WeightGrids {
  int64_t tiles() const { return scale.shape()[1]; }
  int64_t index(int64_t row, int64_t column) const { return row * tiles() + column / tile_size; }

  const Format* type;
  int64_t tile_size;
  Tensor scale;       // float32 [rows, tiles]
  Tensor zero_point;  // int8, of the same shape
};

// Throws ValueError if the weight is not finite, or too large for its scales.
WeightGrids choose_grids(const Context& context, const Tensor& rows, const LayerChoice& choice);

// int8, one code an element.
Tensor nearest_codes(const Context& context, const Tensor& rows, const WeightGrids& grids);

// For each row, the sum of (weight - its quantized value) * mean_of(row, column).
std::vector<double> mean_errors(const Context& context, const Tensor& rows, const Tensor& codes,
                                const WeightGrids& grids,
                                FunctionRef<float(int64_t, int64_t)> mean_of);

}  // namespace samebits
