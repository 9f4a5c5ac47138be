// Weights rearranged into the panels that the products read. Files never hold this layout.
#pragma once
#include <vector>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// A matrix of `depth` x `columns`, read through strides so that either orientation can be packed.
template <typename T>
struct WeightView {
  const T* data;
  int64_t depth;
  int64_t columns;
  int64_t depth_stride;
  int64_t column_stride;

  T at(int64_t k, int64_t column) const { return data[k * depth_stride + column * column_stride]; }
};

// Uninitialised elements, from allocate_weights().
Tensor weight_tensor(DType dtype, const Shape& shape);

// Writes panel number `panel`: [depth][16].
void pack_float_panel(const WeightView<float>& weights, int64_t panel, float* to);

Tensor pack_float_panels(const Context& context, const WeightView<float>& weights);

// At most kMaxInt8Depth rows of an int8 matrix. See Int8Product for the members.
struct Int8Panels {
  int64_t quads = 0;
  Tensor panels;
  std::vector<int32_t> column_sums;
  std::vector<ChainLimits> chain_limits;
};

Int8Panels pack_int8_panels(const Context& context, const WeightView<int8_t>& weights);

}  // namespace samebits
