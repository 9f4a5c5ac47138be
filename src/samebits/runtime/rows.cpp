#include "samebits/runtime/rows.h"

#include <algorithm>

#include "samebits/nodes/linear.h"

namespace samebits {

namespace {

// Each input must have all of the output's axes of rows, or be the same for every row.
std::vector<ValueId> elementwise_inputs(const Rows& rows, const Node& node) {
  const Shape& output = rows.shapes.at(node.outputs[0]);
  const int axes = rows.axes_of(node.outputs[0]);
  std::vector<ValueId> found;
  for (const ValueId input : node.inputs) {
    if (input == kNoValue) {
      continue;
    }
    const Shape& shape = rows.shapes.at(input);
    const int own_axes = std::max(axes - (output.rank() - shape.rank()), 0);
    if (own_axes == axes && shape.slice(0, axes) == output.slice(0, axes)) {
      found.push_back(input);
    } else if (shape.count(0, own_axes) != 1) {
      return {};
    }
  }
  return found;
}

}  // namespace

int Rows::axes_of(ValueId value) const {
  const Shape& shape = shapes.at(value);
  for (int axes = 1; axes <= shape.rank(); ++axes) {
    if (shape.count(0, axes) == count) {
      return axes;
    }
  }
  return 0;
}

std::vector<ValueId> Rows::inputs_of(const Node& node) const {
  const int axes = node.inputs.empty() || node.input(0) == kNoValue ? 0 : axes_of(node.input(0));
  const auto rank_of = [&](ValueId value) {
    return value == kNoValue ? 0 : shapes.at(value).rank();
  };
  const int within_row = rank_of(node.input(0)) - axes;
  const Operator& op = operator_of(node);
  std::vector<ValueId> found;
  if (op.per_token == PerToken::kLinear && within_row > 0 && !mixes_rows(node)) {
    found = {node.inputs[0]};
    for (const LinearLayer& layer : layers_of(node)) {
      if (layer.residual != kNoValue) {
        found.push_back(layer.residual);
      }
    }
  } else if (op.per_token == PerToken::kNorm) {
    const int axis = normalize_axis(node.attributes.integer("axis", -1), rank_of(node.input(0)));
    if (axis >= axes && std::max(rank_of(node.input(1)), rank_of(node.input(2))) <= within_row) {
      found = {node.inputs[0]};
    }
  } else if (op.is_view() ||
             (node.op == "Split" &&
              normalize_axis(node.attributes.integer("axis", 0), rank_of(node.input(0))) >= axes)) {
    found = {node.inputs[0]};
  } else if (op.is_elementwise || op.per_token == PerToken::kCodes ||
             (op.per_token == PerToken::kRotary && within_row > 0)) {
    found = elementwise_inputs(*this, node);
  }
  const auto has_rows = [&](ValueId value) { return axes_of(value) > 0; };
  const bool fits =
      std::ranges::all_of(found, has_rows) && std::ranges::all_of(node.outputs, has_rows);
  return fits ? found : std::vector<ValueId>();
}

Shape with_rows(Shape shape, int axes, int64_t rows) {
  for (int axis = 0; axis < axes; ++axis) {
    shape[axis] = axis + 1 < axes ? 1 : rows;
  }
  return shape;
}

}  // namespace samebits
