// What the passes need to know about the operators that move elements.
#pragma once
#include "samebits/graph/graph.h"

namespace samebits {

// A Transpose node's order of axes, checked, with the default filled in.
Shape transpose_order(const Node& node, int rank);

}  // namespace samebits
