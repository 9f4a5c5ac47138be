// A rotation that spreads each channel of a row over up to 1,024 others, so that no outlier is
// left.
#pragma once
#include <span>
#include <vector>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

struct Rotation {
  // Only random signs, which depend on nothing but a channel's number. Throws ValueError unless
  // `size` is a multiple of kHadamardOrder.
  static Rotation plain(int64_t size);

  explicit operator bool() const { return !gain.empty(); }

  // Each has an element for each channel, or is empty if there is no rotation. `gain` has random
  // signs, and `signs` has the factor that keeps a row's norm.
  std::vector<float> gain;
  std::vector<float> signs;
};

// Each takes rows of channels, and returns new ones; or the same, if there is no rotation.
Tensor rotated_inputs(const Context& context, const Rotation& rotation, const Tensor& inputs);
Tensor rotated_weight(const Context& context, const Rotation& rotation, const Tensor& rows);
// Undoes rotated_weight() in place. It also takes a gradient back through rotated_inputs().
void turn_back(const Context& context, const Rotation& rotation, Tensor& rows);

// Applies the kernel of the same name to each row of `input`. A row is as long as `gain` and
// `signs`, which is a multiple of kHadamardOrder. `output` may be the input.
void hadamard(const Context& context, std::span<const float> input, std::span<const float> gain,
              const float* signs, bool is_transposed, float* output);

}  // namespace samebits
