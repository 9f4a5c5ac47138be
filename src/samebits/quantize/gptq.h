// GPTQ: a layer's weights are rounded one input at a time, and each makes up for the errors of the
// earlier ones, as far as the correlations between the inputs allow.
//
// The inputs X are those that the quantized model gives the layer, and the outputs that it should
// give are X W' + R, where R is what has been lost so far. With X'X + damping = U'U and the errors
// E = W - rounded, the loss is the squared norm of U E' + Z, where U'Z = X'R. So the weights of
// input k are rounded from w[k] + (Z[k] + sum over j > k of U[k][j] E[j]) / U[k][k].
#pragma once
#include "samebits/formats/qtensor.h"
#include "samebits/ops/context.h"

namespace samebits {

// Samples of what a layer reads, each as [samples, channels].
struct LayerSamples {
  Tensor inputs = {};
  // What the float model has there, less `inputs`. Absent if it has the same.
  Tensor input_errors = {};
  // The same for the residual that is added to the layer's outputs.
  Tensor residual_errors = {};
};

class Gptq {
 public:
  // Takes over the samples, and changes them. Dead and duplicated channels are fine. `outputs` is
  // the number of rows that will be rounded.
  Gptq(const Context& context, LayerSamples samples, int64_t outputs);

  // `rows` is float32 [outputs, channels], and `quantization` has tiles and codes of at most a
  // byte. With `first_output`, the place of the rows in the layer, they also make up for the
  // samples' errors.
  QTensor round(const Context& context, const Tensor& rows, const Quantization& quantization,
                std::optional<int64_t> first_output) const;
  // The loss that round() leaves without `first_output`, in units that only this object knows.
  double loss(const Context& context, const Tensor& rows, const Quantization& quantization) const;
  // For each channel, how much of that loss a squared error in it leaves.
  std::vector<float> importance() const;

 private:
  class Rounding;

  void factor(const Context& context, float damping);
  void solve_block(const Kernels& kernels, int64_t first, float* rows, int64_t stride,
                   int64_t count, bool is_factor) const;
  std::vector<float> pull(const Context& context, const Tensor& rows, int64_t first_output,
                          int64_t stride) const;
  const float* upper(int64_t row, int64_t column) const { return &upper_[row * stride_ + column]; }

  // Their inputs have their channels in order_.
  LayerSamples samples_;
  int64_t size_;
  int64_t stride_;
  // Multiplies the product of two samples. Only ratios matter, and at this scale no sum overflows.
  float unit_ = 1;
  // The channels by ascending energy. Rounding starts from the last, whose errors matter most,
  // while the most channels are left to make up for them.
  std::vector<int64_t> order_;
  // U, in that order.
  std::vector<float> upper_;
  // inputs' input_errors, where that takes fewer products than forming R.
  std::vector<float> drift_;
};

}  // namespace samebits
