// Which nodes are one of the kernels' unary functions, and so can go into a product's epilogue.
#pragma once
#include "samebits/graph/graph.h"
#include "samebits/kernels/kernels.h"

namespace samebits {

std::optional<Unary> unary_function_of(const Node& node);

// The operator's name.
std::string_view name_of(Unary function);

}  // namespace samebits
