// The linear layer. Its PackedWeight says whether the input stays float or is quantized:
//
//   y = activation(dot(x, weight) + bias) + residual
//   y = activation(float(exact sum) * (row's scale * column's scale) + bias) + residual
//
// Eager calls and Session both come here, so they give the same bytes.
#pragma once
#include "samebits/ops/matmul/input_block.h"

namespace samebits {

class Linear;

// One layer's part in a run. The residual and the output are [rows][its columns].
struct LinearTarget {
  std::pair<int64_t, int64_t> columns() const;

  const Linear* layer;
  Unary activation;
  const float* residual;
  float* output;
  // The first column and their number, if not all are wanted. The first is a multiple of
  // kColumnUnit.
  std::optional<std::pair<int64_t, int64_t>> some_columns = {};
};

// Layers that read the same rows.
struct LinearJob {
  LinearRows input;
  std::vector<LinearTarget> targets;
};

class Linear {
 public:
  // These two take the weight as PyTorch has it, [out, in], and check their arguments.
  static Linear from_float(const Context& context, const Tensor& weight, const Tensor& bias);
  static Linear from_quantized(const Context& context, const QTensor& weight, const Tensor& bias,
                               RowScaling scaling = RowScaling::kSymmetric);

  // `bias` is copied, and may be null.
  Linear(std::shared_ptr<const PackedWeight> weight, const float* bias);

  int64_t depth() const { return weight_->depth(); }
  int64_t columns() const { return weight_->columns(); }
  const PackedWeight& weight() const { return *weight_; }

  // x is [..., in], of any floating dtype.
  Tensor operator()(ThreadPool& pool, const Tensor& x) const;

  // x has 8-bit codes and one scale, and so has `output`, whose shape does not matter.
  Tensor operator()(ThreadPool& pool, const QTensor& x) const;
  QTensor operator()(ThreadPool& pool, const QTensor& x, const Quantization& output) const;

  // Runs layers of one depth and one backend on one input. Neighbours among them quantize the input
  // once if PackedWeight::shares_input_with allows, and each for itself otherwise.
  static void run(ThreadPool& pool, const LinearRows& input, std::span<const LinearTarget> targets);
  // The same for codes of [rows, depth], with a scale of any value for each of the weights' input
  // tiles. It gives the bytes of training's forward pass, where several tiles are added to +0.
  static void run(ThreadPool& pool, const QTensor& input, std::span<const LinearTarget> targets);
  // Runs many small jobs with one wait for the threads. Each gives the bytes of run().
  static void run_together(ThreadPool& pool, std::span<const LinearJob> jobs);

 private:
  template <typename Rows>
  static void run_part(const Rows& input, std::span<const LinearTarget> targets,
                       const ProductPart& part);
  template <typename Rows>
  static void run_rows(ThreadPool& pool, const Rows& input, std::span<const LinearTarget> targets);

  Shape output_shape(const Shape& input) const;
  QuantizedRows static_codes(const QTensor& x) const;
  const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }

  std::shared_ptr<const PackedWeight> weight_;
  std::vector<float> bias_;
};

}  // namespace samebits
