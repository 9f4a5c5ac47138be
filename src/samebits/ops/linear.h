// The linear layer, in float32 or with int8 weights and a dynamic scale for each row of the input:
//
//   y = activation(float(sum) * (row scale * column scale) + bias) + residual
//
// Eager calls and Session both come here, so they give the same bytes.
#pragma once
#include <span>
#include <vector>

#include "samebits/ops/packing.h"
#include "samebits/tensor/qtensor.h"

namespace samebits {

class Linear;

// One layer's part in a run. The residual and the output are [rows][layer->columns()].
struct LinearTarget {
  const Linear* layer;
  Unary activation;
  const float* residual;
  float* output;
};

class Linear {
 public:
  // These two take the weight as PyTorch has it, [out, in], and check their arguments.
  static Linear from_float(const Context& context, const Tensor& weight, const Tensor& bias);
  static Linear from_quantized(const Context& context, const QTensor& weight, const Tensor& bias);

  // `bias` may be null. Nothing that is passed is kept.
  Linear(const Context& context, const WeightView<float>& weights, const float* bias);
  Linear(const Context& context, const WeightView<int8_t>& weights, const float* scales,
         const float* bias);

  int64_t depth() const { return depth_; }
  int64_t columns() const { return columns_; }

  // x is [..., in], of any floating dtype.
  Tensor operator()(ThreadPool& pool, const Tensor& x,
                    RowScaling scaling = RowScaling::kSymmetric) const;

  // Runs layers that share an input, a precision and a backend. The input is quantized once.
  static void run(ThreadPool& pool, const float* input, int64_t rows, RowScaling scaling,
                  std::span<const LinearTarget> targets);

 private:
  class Block;

  Linear(const Kernels& kernels, int64_t depth, int64_t columns, const float* bias);

  const Kernels* kernels_;
  int64_t depth_;
  int64_t columns_;
  std::vector<float> bias_;
  Tensor float_panels_;
  // One for each kMaxInt8Depth of the depth.
  std::vector<Int8Panels> int8_chunks_;
  std::vector<float> scales_;
  // Empty if they are all zero.
  std::vector<int32_t> zero_points_;
};

}  // namespace samebits
