// The quantized dot product. Dense, batched and ragged products all take one form: lhs is [M, K]
// and rhs [G, N, K], and the gth group of consecutive rows of lhs is multiplied by the gth matrix
// of rhs. Rows past the last group count as zeros.
#pragma once
#include "samebits/train/pass.h"

namespace samebits {

// The output is [M, N]. `act_range` is for a rule with act_static_scale.
ForwardPass dot_forward(const Context& context, const Tensor& lhs, const Tensor& rhs,
                        std::span<const int64_t> group_sizes, const Rule& rule,
                        const Tensor& act_range = {}, const ForwardMemory& memory = {});

// For rhs's gradient, bwd_weight_grad_tile_size cuts each group's rows into tiles.
Tensor dot_backward(const Context& context, const BackwardPass& pass,
                    std::span<const int64_t> group_sizes);

}  // namespace samebits
