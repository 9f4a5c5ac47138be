// Puts quantized layers, and the nodes that quantize their inputs, into a float graph.
#pragma once
#include <map>

#include "samebits/ops/requantize.h"
#include "samebits/quantize/quantized_layer.h"
#include "samebits/quantize/static_plan.h"

namespace samebits {

// The nodes that smooth or rotate a layer's input have names that end in this.
inline constexpr std::string_view kSmoothingSuffix = "/smooth";

struct Rewrite {
  const CodeGrid& grid_of(ValueId x) const { return grids.at(plan.grids.at(x)); }

  // One for each layer of the graph.
  std::vector<LayerJob> jobs = {};
  StaticPlan plan = {};
  // The scale and zero point of each tensor in plan.observed.
  std::map<ValueId, CodeGrid> grids = {};
};

void rewrite_graph(const Context& context, Rewrite rewrite, Graph& graph);

}  // namespace samebits
