// The linear layer, in float32 or with int8 weights and a dynamic scale for each row of the input:
//
//   y = activation(float(sum) * (row scale * column scale) + bias) + residual
//
// Eager calls and Session both come here, so they give the same bytes.
#pragma once
#include <optional>
#include <span>
#include <vector>

#include "samebits/formats/qtensor.h"
#include "samebits/ops/matmul/int4_matrix.h"
#include "samebits/ops/matmul/int8_matrix.h"

namespace samebits {

class Linear;

// One layer's part in a run. The residual and the output are [rows][layer->columns()].
struct LinearTarget {
  const Linear* layer;
  Unary activation;
  const float* residual;
  float* output;
};

// A quantized layer reads (x - shift) * gain. Either may be null.
struct LinearRows {
  const float* x;
  int64_t rows;
  RowScaling scaling;
  const float* shift = nullptr;
  const float* gain = nullptr;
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

  // For inputs that are quantized in tiles, each of which lies within one block of the weights. The
  // tiles' products meet in one ascending chain of fused multiply-adds.
  Linear(const Context& context, const TiledWeights& weights, int64_t tile_size, RowScaling scaling,
         const float* bias);

  int64_t depth() const { return depth_; }
  int64_t columns() const { return columns_; }

  // x is [..., in], of any floating dtype.
  Tensor operator()(ThreadPool& pool, const Tensor& x,
                    RowScaling scaling = RowScaling::kSymmetric) const;

  // x has 8-bit codes and one scale, and so has `output`, whose shape does not matter.
  Tensor operator()(ThreadPool& pool, const QTensor& x) const;
  QTensor operator()(ThreadPool& pool, const QTensor& x, const Quantization& output) const;

  // Runs layers that share an input, a precision and a backend. The input is quantized once.
  static void run(ThreadPool& pool, const LinearRows& input, std::span<const LinearTarget> targets);

 private:
  Linear(const Kernels& kernels, int64_t depth, int64_t columns, const float* bias);

  Shape output_shape(const Shape& input) const;
  const Int8Matrix& int8_weights() const;
  const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }
  void multiply_codes(ThreadPool& pool, const QTensor& x, const ProductOutput& output) const;

  GroupBlock quantize_groups(const LinearRows& input, const ProductPart& part) const;
  std::span<CodeBlock> quantize_tiles(const LinearRows& input, const ProductPart& part) const;
  void multiply_tiles(std::span<CodeBlock> tiles, int64_t column, int64_t columns,
                      const ProductOutput& output) const;

  const Kernels* kernels_;
  int64_t depth_;
  int64_t columns_;
  std::vector<float> bias_;
  Tensor float_panels_;
  // One for each tile.
  std::vector<Int8Matrix> int8_;
  std::optional<Int4Matrix> int4_;
};

}  // namespace samebits
