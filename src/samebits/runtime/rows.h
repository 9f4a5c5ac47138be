// Which values of a plan have a row for each token or pixel, and which steps keep the rows apart.
#pragma once
#include <unordered_map>

#include "samebits/nodes/operator.h"

namespace samebits {

struct Rows {
  // How many leading axes of a value run over the rows; 0 if none do.
  int axes_of(ValueId value) const;
  // The inputs of which each row of the outputs reads just its own. None if the node mixes rows,
  // or is not known to keep them apart.
  std::vector<ValueId> inputs_of(const Node& node) const;

  const std::unordered_map<ValueId, Shape>& shapes;
  int64_t count;
};

// The shape with `rows` in place of what its first axes hold.
Shape with_rows(Shape shape, int axes, int64_t rows);

}  // namespace samebits
