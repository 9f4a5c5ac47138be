// 3 x 3 convolutions on codes with 2.25 times fewer multiplications, but of 16 bits. That wins
// where exact products of bytes are no faster than those of words. The bytes do not change.
#pragma once
#include "samebits/formats/qtensor.h"
#include "samebits/ops/conv/window.h"
#include "samebits/ops/matmul/product_output.h"

namespace samebits {

class Winograd {
 public:
  // Whether filters of this size can be taken, and are small enough to repay 3.6 times the memory.
  static bool takes_filters(int64_t outputs, int64_t inputs);
  static bool takes_window(const Window& window);

  // `filters` are codes of [outputs, 9, inputs].
  Winograd(const Context& context, const Tensor& filters, const Quantization& quantization);

  // For one sample, where `output` starts. The output is not wide.
  void run(ThreadPool& pool, const Window& window, const uint8_t* image, RowQuantization parameters,
           const float* scales, const ProductOutput& output) const;

 private:
  const Kernels* kernels_;
  int64_t outputs_;
  int64_t inputs_;
  Tensor weights_;
  std::vector<int32_t> weight_sums_;
};

}  // namespace samebits
