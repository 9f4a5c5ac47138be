// Checks a caller's inputs against what the model declares.
#pragma once
#include "samebits/graph/graph.h"

namespace samebits {

using Feeds = std::map<std::string, Tensor>;

// Returns the tensors in the order of graph.inputs. Throws ValueError for a missing, unknown or
// misshapen input, and TypeError for a wrong dtype. Axes with the same name must have one size:
// the passes rely on it.
std::vector<Tensor> check_feeds(const Graph& graph, const Feeds& feeds);

std::string port_names(const std::vector<Port>& ports);

}  // namespace samebits
