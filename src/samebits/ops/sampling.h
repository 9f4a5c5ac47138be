// From a language model's logits to a token, or to a token's probability.
#pragma once
#include <span>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

struct Sampling {
  // With 0, the likeliest token; of equals, the first.
  float temperature = 0;
  // Keeps this many of the likeliest tokens, or all for 0; then the fewest of those that hold this
  // share of their probability.
  int64_t top_k = 0;
  float top_p = 1;
  uint64_t seed = 0;
};

// The result depends on the arguments alone. Throws ValueError if a logit is NaN.
int64_t sample_token(const Kernels& kernels, std::span<const float> logits,
                     const Sampling& sampling, int64_t position);

// The sum, over the rows of `logits`, of the natural logarithm of that row's token's probability.
double log_likelihood(const Context& context, const Tensor& logits,
                      std::span<const int64_t> tokens);

}  // namespace samebits
