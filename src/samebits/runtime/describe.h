// What a node of an optimised graph does, for people.
#pragma once
#include "samebits/graph/graph.h"

namespace samebits {

struct NodeSummary {
  // The weights' dtype where it has weights, else the output's.
  std::string_view precision;
  // The steps that run inside it.
  std::vector<std::string> fused;
  // How many of the model's layers it stands for.
  size_t layers = 1;
};

NodeSummary summarize(const Graph& graph, const Node& node);

}  // namespace samebits
