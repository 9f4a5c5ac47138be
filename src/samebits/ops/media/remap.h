// Copies a tensor through one table of positions for each axis: padding, tiling, nearest resizing.
#pragma once
#include <span>
#include <vector>

#include "samebits/base/thread_pool.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// For each position on an axis of the output, the position on the input's that it copies.
using AxisMap = std::vector<int64_t>;
// In a map: a position that takes the fill value.
inline constexpr int64_t kOutside = -1;

AxisMap identity_map(int64_t size);

// `maps` has one entry for each axis. `fill` holds one element of the output's dtype; if it is
// absent, zero is used.
void remap(ThreadPool& pool, const Tensor& input, std::span<const AxisMap> maps, const Tensor& fill,
           Tensor& output);

}  // namespace samebits
