// GPTQ: a row's weights are rounded one at a time, and each makes up for the errors of the earlier
// ones, as far as the correlations between the layer's inputs allow.
//
// With the inputs' second moments factored as L D L', weight k is rounded from
// w[k] + sum over j > k of error[j] * L[j][k]. That is GPTQ's result, with no inverse to take.
#pragma once
#include "samebits/formats/qtensor.h"
#include "samebits/ops/context.h"

namespace samebits {

class Gptq {
 public:
  // `inputs` is [samples, columns]. Dead and duplicated columns are fine.
  Gptq(const Context& context, const Tensor& inputs);

  // `rows` is float32 [outputs, columns]. `quantization` has tiles, and codes of at most a byte.
  QTensor round(const Context& context, const Tensor& rows, const Quantization& quantization) const;

 private:
  void factor_block(const Context& context, const Tensor& series, int64_t first, float damping);

  int64_t size_;
  // The columns by ascending energy. Rounding starts from the last, whose errors matter most, while
  // the most columns are left to make up for them.
  std::vector<int64_t> order_;
  // L, with its rows and columns in that order.
  Tensor factor_;
};

}  // namespace samebits
