// Operators that change a tensor's shape and leave its bytes where they are.
#include "samebits/nodes/operator.h"

namespace samebits {

namespace {

void set_view(Inference& node, Dims shape) {
  node.output().shape = std::move(shape);
  node.output().elements = node.input(0).elements;
}

void reshape_shapes(Inference& node) {
  const std::optional<Dims> asked = node.elements(1);
  if (!asked) {
    return;
  }
  const bool zero_copies = node.node.attributes.integer("allowzero", 0) == 0;
  const auto refuse = [&] {
    return ValueError("a tensor of shape ", node.shape(0), " cannot take the shape ", *asked);
  };
  Dims shape = *asked;
  std::optional<size_t> free_axis;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0 && zero_copies) {
      if (axis >= node.shape(0).size()) {
        throw refuse();
      }
      shape[axis] = node.shape(0)[axis];
    } else if (shape[axis] == -1 && !free_axis) {
      free_axis = axis;
      shape[axis] = 1;
    } else if (!shape[axis].is_never_negative()) {
      if (shape[axis].is_constant()) {
        throw refuse();
      }
      shape[axis] = Dim::unknown();
    }
  }
  const Dim have = product(node.shape(0));
  const Dim taken = product(shape);
  if (free_axis) {
    shape[*free_axis] = exact_quotient(have, taken);
  }
  if (have.is_constant() && taken.is_constant() &&
      (free_axis ? shape[*free_axis].is_unknown() : have != taken)) {
    throw refuse();
  }
  set_view(node, std::move(shape));
}

void flatten_shapes(Inference& node) {
  const int64_t asked = node.node.attributes.integer("axis", 1);
  const int rank = node.rank(0);
  const int axis = asked == rank ? rank : normalize_axis(asked, rank);
  set_view(node,
           {product(slice(node.shape(0), 0, axis)), product(slice(node.shape(0), axis, rank))});
}

void squeeze_shapes(Inference& node) {
  const Dims& input = node.shape(0);
  const std::optional<Ints> axes = node.has(1) ? node.integers(1) : Ints{};
  if (!axes || (axes->empty() && !concrete(input))) {
    return;
  }
  const auto removed = mark_axes(*axes, node.rank(0));
  Dims shape;
  for (size_t axis = 0; axis < input.size(); ++axis) {
    if (removed[axis] && input[axis].is_constant() && input[axis] != 1) {
      throw ValueError("axis ", axis, " of ", input, " cannot be removed: its size is not 1");
    }
    if (axes->empty() ? input[axis] != 1 : !removed[axis]) {
      shape.push_back(input[axis]);
    }
  }
  set_view(node, std::move(shape));
}

void unsqueeze_shapes(Inference& node) {
  const std::optional<Ints> axes = node.integers(1);
  if (!axes) {
    return;
  }
  const int64_t rank = node.rank(0) + std::ssize(*axes);
  const auto added = mark_axes(*axes, rank);
  auto kept = node.shape(0).begin();
  Dims shape;
  for (int64_t axis = 0; axis < rank; ++axis) {
    shape.push_back(added[axis] ? Dim(1) : *kept++);
  }
  set_view(node, std::move(shape));
}

}  // namespace

void add_view_operators(OperatorTable& table) {
  table.add("Reshape", 2, 2, dtype_of_first, reshape_shapes, nullptr, {.attributes = "allowzero"});
  table.add("Flatten", 1, 1, dtype_of_first, flatten_shapes, nullptr, {.attributes = "axis"});
  table.add("Squeeze", 1, 2, dtype_of_first, squeeze_shapes, nullptr);
  table.add("Unsqueeze", 2, 2, dtype_of_first, unsqueeze_shapes, nullptr);
}

}  // namespace samebits
