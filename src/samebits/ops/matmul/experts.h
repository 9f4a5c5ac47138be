// A mixture of experts. The tokens are grouped by the experts that they chose, and all groups go
// through each product together, so no other expert's weights are read.
#pragma once
#include "samebits/ops/hadamard.h"
#include "samebits/ops/matmul/linear.h"

namespace samebits {

// What the cures do to a layer's input: rotated(x - shift) * gain. Each part may be empty.
struct InputCures {
  std::vector<float> shift;
  Rotation rotation;
  std::vector<float> gain;
};

// down(activation(gate(x)) * up(x))
struct Expert {
  InputCures before_gate;  // and before up
  InputCures before_down;
  Linear gate;
  Linear up;
  Linear down;
};

// Each has a row for each token.
struct Routing {
  const Tensor& x;
  const Tensor& sums;
  const Tensor& shares;   // of each expert
  const Tensor& choices;  // int64; a number that is no expert's, or is repeated, counts for nothing
};

// output = sums + share * expert(x) for each chosen expert, in the order of their numbers. All
// experts have the same sizes.
void mix_experts(const Context& context, std::span<const Expert> experts, Unary activation,
                 const Routing& routing, Tensor& output);

}  // namespace samebits
