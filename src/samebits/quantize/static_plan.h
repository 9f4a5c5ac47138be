// Decides which tensors of a statically quantized graph become codes, so that the graph stays in
// integers from one convolution to the next.
#pragma once
#include <map>
#include <set>

#include "samebits/calib/observer.h"
#include "samebits/nodes/builder.h"

namespace samebits {

struct StaticPlan {
  // Maps each quantized tensor to the tensor whose range it takes: itself, or the one from which a
  // node such as Reshape moved its elements.
  std::map<ValueId, ValueId> grids;
  // For each tensor whose range is observed, how the static layer that reads it observes it.
  std::map<ValueId, ObserverSettings> observed;
  // The nodes that read the quantized tensors. Other nodes and the outputs read the floats.
  std::set<size_t> readers;
};

// The keys of `static_layers` are the indices of the Conv, ConvTranspose and MatMul nodes that take
// codes.
StaticPlan plan_static(Graph& graph, const std::map<size_t, ObserverSettings>& static_layers);

}  // namespace samebits
