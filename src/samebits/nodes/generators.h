// What the passes need to know about the operators that make tensors from sizes.
#pragma once
#include "samebits/graph/graph.h"

namespace samebits {

// The axes [first, last) that a Shape node reports.
std::pair<int, int> shape_node_axes(const Node& node, int rank);

}  // namespace samebits
