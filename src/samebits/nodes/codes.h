// What the operators on codes share.
#pragma once
#include "samebits/nodes/builder.h"
#include "samebits/nodes/operator.h"
#include "samebits/ops/requantize.h"

namespace samebits {

// A CodeGrid as an attribute of a fused node, and back.
Attribute as_attribute(const CodeGrid& grid);
CodeGrid grid_of(const Node& node, std::string_view attribute);
// A uint8 constant.
ValueId zero_point_of(GraphBuilder& graph, const CodeGrid& grid, std::string name = "");

// For two 8-bit operands, followed by their zero points.
DType integer_product_dtype(const Inference& node);

// Throws ValueError unless the input is left out, or has one element, or a list of `count`.
void check_one_or(const Inference& node, size_t index, const Dim& count);
// The same for a tensor of any shape.
void check_one_or_all(const Inference& node, size_t index, const Dims& shape);

}  // namespace samebits
