#include "samebits/ops/linear.h"

#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

void check_weight_shape(const Shape& shape) {
  if (shape.rank() != 2) {
    throw ValueError("weight has shape ", shape, "; it must be [out, in]");
  }
}

Tensor checked_bias(const Context& context, const Tensor& bias, int64_t columns) {
  if (bias && bias.shape() != Shape{columns}) {
    throw ValueError("bias has shape ", bias.shape(), "; a weight with ", columns,
                     " outputs needs ", Shape{columns});
  }
  return bias ? as_float32(context, bias, "bias") : bias;
}

}  // namespace

Linear::Linear(const Kernels& kernels, int64_t depth, int64_t columns, const float* bias)
    : kernels_(&kernels), depth_(depth), columns_(columns) {
  if (bias != nullptr) {
    bias_.assign(bias, bias + columns);
  }
}

Linear::Linear(const Context& context, const WeightView<float>& weights, const float* bias)
    : Linear(context.kernels, weights.depth, weights.columns, bias) {
  float_panels_ = pack_float_panels(context, weights);
}

Linear::Linear(const Context& context, const WeightView<int8_t>& weights, const float* scales,
               const float* bias)
    : Linear(context.kernels, weights.depth, weights.columns, bias) {
  int8_.emplace(context, weights, scales);
}

Linear Linear::from_float(const Context& context, const Tensor& weight, const Tensor& bias) {
  check_weight_shape(weight.shape());
  const int64_t columns = weight.shape()[0];
  const int64_t depth = weight.shape()[1];
  const Tensor values = as_float32(context, weight, "weight");
  return {context, WeightView<float>{values.data<float>(), depth, columns, 1, depth},
          checked_bias(context, bias, columns).data<float>()};
}

Linear Linear::from_quantized(const Context& context, const QTensor& weight, const Tensor& bias) {
  check_weight_shape(weight.shape());
  const int64_t columns = weight.shape()[0];
  const int64_t depth = weight.shape()[1];
  const Int8Weights int8 = Int8Weights::of(weight);
  Linear layer(context.kernels, depth, columns, checked_bias(context, bias, columns).data<float>());
  layer.int8_.emplace(context,
                      WeightView<int8_t>{int8.codes.data<int8_t>(), depth, columns, 1, depth},
                      int8.scales.data(), int8.zero_points.data());
  return layer;
}

Shape Linear::output_shape(const Shape& input) const {
  if (input.rank() == 0 || input.back() != depth_) {
    throw ValueError("x has shape ", input, "; a weight of shape ", Shape{columns_, depth_},
                     " needs a last axis of ", depth_);
  }
  Shape shape = input;
  shape[shape.rank() - 1] = columns_;
  return shape;
}

Tensor Linear::operator()(ThreadPool& pool, const Tensor& x, RowScaling scaling) const {
  Tensor output(DType::kFloat32, output_shape(x.shape()));
  const Tensor input = as_float32({*kernels_, pool}, x, "x");
  const LinearTarget target{this, Unary::kIdentity, nullptr, output.data<float>()};
  run(pool, input.data<float>(), x.shape().count(0, x.rank() - 1), scaling, {&target, 1});
  return output;
}

const Int8Matrix& Linear::int8_weights() const {
  if (!int8_) {
    throw TypeError(
        "x is a QTensor and the weight is float; quantize the weight, or pass x.dequantize()");
  }
  return *int8_;
}

void Linear::multiply_codes(ThreadPool& pool, const QTensor& x, const ProductOutput& output) const {
  const Int8Matrix& weights = int8_weights();
  const CodeGrid grid = CodeGrid::of(x, "x");
  const Tensor codes = unsigned_codes(int_repr(x));
  const int64_t rows = x.shape().count(0, x.shape().rank() - 1);
  for_each_product_part(pool, rows, depth_, columns_, [&](const ProductPart& part) {
    CodeBlock block(*kernels_, part.rows, depth_);
    block.take_rows(codes.data<uint8_t>() + part.row * depth_, depth_);
    std::fill_n(&block.parameters(0), part.rows, RowQuantization{grid.scale, grid.zero_point});
    block.seal();
    const auto [column, columns] = part.columns_of(columns_);
    block.multiply(weights, column, columns, output.from(part.row, column));
  });
}

Tensor Linear::operator()(ThreadPool& pool, const QTensor& x) const {
  Tensor output(DType::kFloat32, output_shape(x.shape()));
  multiply_codes(
      pool, x,
      ProductOutput({.bias = bias(), .output = output.data<float>(), .output_stride = columns_}));
  return output;
}

QTensor Linear::operator()(ThreadPool& pool, const QTensor& x, const Quantization& output) const {
  const Quantization result(output.type(), {output_shape(x.shape()), {}}, output.scale(),
                            output.zero_point());
  const Requantizer requantizer(CodeGrid::of(x, "x").scale, int8_weights().scales(),
                                bias_.empty() ? Tensor() : Tensor::of(bias_),
                                CodeGrid::of(output, "the output"), int8_weights().largest_sum());
  Tensor storage(DType::kUInt8, {result.shape().count()});
  multiply_codes(pool, x, {storage.data<uint8_t>(), columns_, requantizer});
  if (output.type().is_signed()) {
    flip_signs(storage.data<uint8_t>(), storage.count(), storage.data<uint8_t>());
  }
  return {result, storage};
}

void Linear::run(ThreadPool& pool, const float* input, int64_t rows, RowScaling scaling,
                 std::span<const LinearTarget> targets) {
  int64_t all_columns = 0;
  for (const LinearTarget& target : targets) {
    all_columns += target.layer->columns_;
  }
  const Linear& first = *targets.front().layer;
  const Kernels& kernels = *first.kernels_;
  const int64_t depth = first.depth_;
  for_each_product_part(pool, rows, depth, all_columns, [&](const ProductPart& part) {
    const float* x = input + part.row * depth;
    std::optional<CodeBlock> block;
    if (first.int8_) {
      block.emplace(kernels, part.rows, depth);
      for (int64_t row = 0; row < part.rows; ++row) {
        block->parameters(row) =
            kernels.quantize_row(x + row * depth, depth, scaling, block->row(row));
      }
      block->seal();
    }
    for (const LinearTarget& target : targets) {
      const Linear& layer = *target.layer;
      const auto [column, columns] = part.columns_of(layer.columns_);
      if (columns == 0) {
        continue;
      }
      const ProductOutput output = ProductOutput({layer.bias(), target.residual, target.activation,
                                                  target.output, layer.columns_})
                                       .from(part.row, column);
      if (block) {
        block->multiply(layer.int8_weights(), column, columns, output);
      } else {
        kernels.float_product({x, depth, part.rows, depth,
                               layer.float_panels_.data<float>() + column * depth, columns,
                               output.floats()});
      }
    }
  });
}

}  // namespace samebits
