// Puts quantized layers, and the nodes that quantize their inputs, into a float graph.
#pragma once
#include <map>

#include "samebits/ops/requantize.h"
#include "samebits/quantize/quantized_layer.h"
#include "samebits/quantize/static_plan.h"

namespace samebits {

// The nodes that smooth a layer's input have names that end in this.
inline constexpr std::string_view kSmoothingSuffix = "/smooth";

struct Rewrite {
  std::span<const Layer> layers;
  std::span<const LayerChoice> choices;
  // By layer; null for one that stays in float. Layers may share one, as a table and its transpose
  // do.
  std::vector<std::shared_ptr<const QuantizedLayer>> results;
  StaticPlan plan = {};
  // For each tensor in plan.observed.
  std::map<ValueId, CodeGrid> grids = {};
};

void rewrite_graph(const Context& context, const Rewrite& rewrite, Graph& graph);

}  // namespace samebits
