// A rotation that spreads each channel of a row over up to 1,024 others, so that no outlier is
// left.
#pragma once
#include <span>

#include "samebits/ops/context.h"

namespace samebits {

// Applies the kernel of the same name to each row of `input`. A row is as long as `gain` and
// `signs`, which is a multiple of kHadamardOrder. `output` may be the input.
void hadamard(const Context& context, std::span<const float> input, std::span<const float> gain,
              const float* signs, bool is_transposed, float* output);

}  // namespace samebits
