// What a node of an optimised graph does, for people.
#pragma once
#include "samebits/runtime/plan.h"

namespace samebits {

struct NodeSummary {
  // The weights' dtype where it has weights, else the output's.
  std::string precision;
  // The steps that run inside it.
  std::vector<std::string> fused;
  // How many of the model's layers it stands for.
  size_t layers = 1;
};

NodeSummary summarize(const Graph& graph, const Node& node);

// What a node must do in one run.
struct NodeWork {
  // Two for each multiply-add of a product.
  double operations = 0;
  // Read and written, weights apart.
  double bytes = 0;
};

// For each node of the graph. Nodes with bodies, and those whose shapes depend on values, get 0.
std::vector<NodeWork> count_work(const Context& context, const Graph& graph,
                                 std::span<const Shape> inputs);

}  // namespace samebits
