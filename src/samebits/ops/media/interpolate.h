// Linear and cubic interpolation of a float32 tensor, one axis at a time.
#pragma once
#include <span>
#include <vector>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

struct Filter {
  bool is_cubic;
  double cubic_a;
  // Whether positions beyond the ends get no weight, instead of repeating the end.
  bool excludes_outside;
};

struct AxisSampling {
  int axis;
  // Where on the input's axis each output position lies; no more than its length beyond its ends.
  std::vector<double> coordinates;
  // At most 1. Below 1, the filter is that much wider, against aliasing.
  double sharpness;
};

// Takes the axes in the order given; there is at least one. Neither tensor is empty.
void interpolate(const Context& context, const Tensor& input, const Filter& filter,
                 std::span<const AxisSampling> axes, Tensor& output);

}  // namespace samebits
