#include "samebits/ops/scores.h"

#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"

namespace samebits {

Tensor class_scores(const Context& context, const Tensor& logits, std::string_view activation) {
  if (activation != "softmax" && activation != "sigmoid" && activation != "none") {
    throw ValueError("activation is '", activation, "'; it must be softmax, sigmoid or none");
  }
  const Tensor input = as_float32(context, logits, "logits");
  const int64_t classes = input.shape()[normalize_axis(-1, input.rank())];
  if (activation == "none" || classes == 0) {
    return input.clone();
  }
  Tensor scores(DType::kFloat32, input.shape());
  for_each_index(context.pool, input.count() / classes, classes, [&](int64_t row) {
    const float* from = input.data<float>() + row * classes;
    float* to = scores.data<float>() + row * classes;
    if (activation == "softmax") {
      context.kernels.softmax(from, classes, to);
    } else {
      context.kernels.unary(Unary::kSigmoid, from, classes, to);
    }
  });
  return scores;
}

}  // namespace samebits
