// From a model's outputs to a task's results: a vector for each text, or a score for each class.
#pragma once
#include <string_view>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// `hidden` is [batch, tokens, size] and `mask` is [batch, tokens], nonzero at real tokens. `mode`
// is mean, max, cls (the first real token) or last. Real tokens are selected, never weighted, so
// nothing at a padded position matters. A sample without tokens gives zeros.
Tensor pool_tokens(const Context& context, const Tensor& hidden, const Tensor& mask,
                   std::string_view mode);

// Divides each vector along the last axis by its length, or by 1e-12 if that is more.
Tensor normalize_rows(const Context& context, const Tensor& x);

// `activation` is softmax (along the last axis), sigmoid or none. The result is float32.
Tensor class_scores(const Context& context, const Tensor& logits, std::string_view activation);

}  // namespace samebits
