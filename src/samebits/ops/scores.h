// From a classifier's logits to its scores.
#pragma once
#include <string_view>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// `activation` is softmax (along the last axis), sigmoid or none. The result is float32.
Tensor class_scores(const Context& context, const Tensor& logits, std::string_view activation);

}  // namespace samebits
