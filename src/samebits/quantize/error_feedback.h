// Error-compensating rounding (GPTQ). A row's weights are rounded one at a time, and each takes up
// what it can of the errors so far, as the correlations between the layer's inputs allow.
//
// With the inputs' second moments factored as L D L', weight k is rounded from
// w[k] + sum over j > k of error[j] * L[j][k]. That is GPTQ's result, with no inverse to take.
#pragma once
#include "samebits/quantize/weights.h"

namespace samebits {

class ErrorFeedback {
 public:
  // `inputs` is [samples, columns]. Dead and duplicated columns are fine.
  ErrorFeedback(const Context& context, const Tensor& inputs);

  Tensor codes(const Context& context, const Tensor& rows, const WeightGrids& grids) const;

 private:
  void factor_block(const Context& context, const Tensor& series, int64_t first, float damping);
  void round_block(const WeightGrids& grids, int64_t row, int64_t first, float* targets,
                   float* errors, int8_t* codes) const;

  int64_t size_;
  // The columns by ascending energy. The last are rounded first, while most can still make up for
  // them.
  std::vector<int64_t> order_;
  // Lower triangular, in that order.
  Tensor factor_;
};

}  // namespace samebits
