// Decides which tensors of a statically quantized graph become codes, so that it stays in integers
// from one convolution to the next, and leaves them only where it must.
#pragma once
#include <map>
#include <set>

#include "samebits/nodes/builder.h"

namespace samebits {

struct StaticPlan {
  // For each tensor that is quantized, the one whose range it takes: itself, or the one that its
  // elements were moved from.
  std::map<ValueId, ValueId> grids;
  // For each tensor whose range is observed, the static layer that wants it.
  std::map<ValueId, size_t> observed;
  // The nodes that read the quantized tensors. Any other, and the model's outputs, keep floats.
  std::set<size_t> readers;
};

// `static_layers` holds the numbers of the Conv, ConvTranspose and MatMul nodes that take codes.
StaticPlan plan_static(Graph& graph, const std::set<size_t>& static_layers);

}  // namespace samebits
