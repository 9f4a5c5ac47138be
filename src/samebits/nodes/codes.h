// What the operators on codes share.
#pragma once
#include "samebits/nodes/builder.h"
#include "samebits/nodes/operator.h"
#include "samebits/ops/requantize.h"

namespace samebits {

// A CodeGrid as an attribute of a fused node, and back.
Attribute as_attribute(const CodeGrid& grid);
CodeGrid grid_of(const Node& node, std::string_view attribute);
// Adds the grid's zero point as a uint8 constant.
ValueId zero_point_of(GraphBuilder& graph, const CodeGrid& grid, std::string name = "");

// The dtype rule for a product of two 8-bit operands, which are followed by their zero points.
DType integer_product_dtype(const Inference& node);

// Throws ValueError unless the input is left out, or has one element, or a list of `count`.
void check_one_or(const Inference& node, size_t index, const Dim& count);
// Throws ValueError unless the input is left out, or has one element, or has this shape.
void check_one_or_all(const Inference& node, size_t index, const Dims& shape);

}  // namespace samebits
