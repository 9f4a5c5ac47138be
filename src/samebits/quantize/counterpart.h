// Finds, in a quantized graph, the nodes that stand for one layer of the float graph.
#pragma once
#include "samebits/quantize/layers.h"

namespace samebits {

struct Counterpart {
  // It takes the layer's float input as "x", and has one output.
  Graph graph;
  bool includes_bias = false;
  // float, int8 or int4; and float, dynamic or static.
  std::string weights = "float";
  std::string activations = "float";
  int64_t bytes = 0;
};

// By the node's name. Nothing if there is none, or if its input is not quantized from floats.
std::optional<Counterpart> find_counterpart(const Graph& quantized, const Layer& layer);

}  // namespace samebits
