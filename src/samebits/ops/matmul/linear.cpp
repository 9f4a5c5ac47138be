#include "samebits/ops/matmul/linear.h"

#include "samebits/base/checked.h"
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

std::pair<int64_t, int64_t> LinearTarget::columns() const {
  return some_columns.value_or(std::pair(int64_t{0}, layer->columns()));
}

Linear::Linear(std::shared_ptr<const PackedWeight> weight, const float* bias)
    : weight_(std::move(weight)), bias_(bias, bias != nullptr ? bias + columns() : bias) {}

Linear Linear::from_float(const Context& context, const Tensor& weight, const Tensor& bias) {
  check_weight_shape(weight.shape());
  const bool is_half = weight.dtype() == DType::kFloat16 || weight.dtype() == DType::kBFloat16;
  const QTensor matrix =
      QTensor::of_floats(is_half ? weight : as_float32(context, weight, "weight"));
  return {std::make_shared<PackedWeight>(context, matrix, 0, std::nullopt),
          checked_bias(context, bias, weight.shape()[0]).data<float>()};
}

Linear Linear::from_quantized(const Context& context, const QTensor& weight, const Tensor& bias,
                              RowScaling scaling) {
  check_weight_shape(weight.shape());
  const int64_t tile_size = weight.granularity().tile_size.value_or(0);
  const bool takes_groups =
      weight.format().is_packed() && tile_size > 0 && tile_size % kGroupDepth == 0;
  const InputTiles input{takes_groups ? kGroupDepth : tile_size, scaling};
  return {std::make_shared<PackedWeight>(
              context, weight, 0,
              weight.format().multiplies_as_integers() ? std::optional(input) : std::nullopt),
          checked_bias(context, bias, weight.shape()[0]).data<float>()};
}

Shape Linear::output_shape(const Shape& input) const {
  if (input.rank() == 0 || input.back() != depth()) {
    throw ValueError("x has shape ", input, "; a weight of shape ", Shape{columns(), depth()},
                     " needs a last axis of ", depth());
  }
  Shape shape = input;
  shape[shape.rank() - 1] = columns();
  return shape;
}

Tensor Linear::operator()(ThreadPool& pool, const Tensor& x) const {
  Tensor output(DType::kFloat32, output_shape(x.shape()));
  const Tensor input = as_float32({weight_->kernels(), pool}, x, "x");
  const LinearTarget target{this, Unary::kIdentity, nullptr, output.data<float>()};
  run(pool, LinearRows{input.data<float>(), x.shape().count(0, x.rank() - 1)}, {&target, 1});
  return output;
}

QuantizedRows Linear::static_codes(const QTensor& x) const {
  if (weight_->input()) {
    CodeGrid::of(x, "x");
  }
  if (weight_->tile_size() < depth()) {
    throw TypeError(
        "x is a QTensor and the weight has a tile_size; quantize the weight with one scale for "
        "each output, or pass x.dequantize()");
  }
  return {x, *weight_};
}

Tensor Linear::operator()(ThreadPool& pool, const QTensor& x) const {
  Tensor output(DType::kFloat32, output_shape(x.shape()));
  const LinearTarget target{this, Unary::kIdentity, nullptr, output.data<float>()};
  run_rows(pool, static_codes(x), {&target, 1});
  return output;
}

QTensor Linear::operator()(ThreadPool& pool, const QTensor& x, const Quantization& output) const {
  const Quantization result(output.format(), {output_shape(x.shape()), {}}, output.scale(),
                            output.zero_point());
  const QuantizedRows input = static_codes(x);
  const Requantizer requantizer(x.scale_of(0), weight_->scales(),
                                bias_.empty() ? Tensor() : Tensor::of(bias_),
                                CodeGrid::of(output, "the output"), weight_->largest_sum());
  Tensor storage(DType::kUInt8, {result.shape().count()});
  const ProductOutput codes(storage.data<uint8_t>(), columns(), requantizer);
  for_each_product_part(pool, input.rows, depth(), columns(), [&](const ProductPart& part) {
    const auto [column, count] = part.columns_of(columns());
    InputBlock(*weight_, input, part)
        .multiply(*weight_, column, count, codes.from(part.row, column));
  });
  if (output.format().is_signed()) {
    flip_signs(storage.data<uint8_t>(), storage.count(), storage.data<uint8_t>());
  }
  return {result, storage};
}

template <typename Rows>
void Linear::run_part(const Rows& input, std::span<const LinearTarget> targets,
                      const ProductPart& part) {
  std::optional<InputBlock> block;
  const PackedWeight* previous = nullptr;
  for (const LinearTarget& target : targets) {
    const PackedWeight& weight = target.layer->weight();
    const auto [first, wanted] = target.columns();
    const auto [column, columns] = part.columns_of(wanted);
    if (columns == 0) {
      continue;
    }
    if (!block || !weight.shares_input_with(*previous)) {
      block.emplace(weight, input, part);
    }
    previous = &weight;
    const float* bias = target.layer->bias();
    const ProductOutput whole({bias != nullptr ? bias + first : bias, target.residual,
                               target.activation, target.output, wanted});
    block->multiply(weight, first + column, columns, whole.from(part.row, column));
  }
}

template <typename Rows>
void Linear::run_rows(ThreadPool& pool, const Rows& input, std::span<const LinearTarget> targets) {
  int64_t all_columns = 0;
  for (const LinearTarget& target : targets) {
    all_columns += target.columns().second;
  }
  const int64_t depth = targets.front().layer->depth();
  for_each_product_part(pool, input.rows, depth, all_columns,
                        [&](const ProductPart& part) { run_part(input, targets, part); });
}

void Linear::run(ThreadPool& pool, const LinearRows& input, std::span<const LinearTarget> targets) {
  run_rows(pool, input, targets);
}

void Linear::run(ThreadPool& pool, const QTensor& input, std::span<const LinearTarget> targets) {
  for (const LinearTarget& target : targets) {
    run_rows(pool, QuantizedRows(input, target.layer->weight()), {&target, 1});
  }
}

void Linear::run_together(ThreadPool& pool, std::span<const LinearJob> jobs) {
  constexpr int64_t kTasksForEachThread = 4;
  std::vector<std::pair<const LinearJob*, int64_t>> blocks;
  for (const LinearJob& job : jobs) {
    for (int64_t row = 0; row < job.input.rows; row += kBlockRows) {
      blocks.emplace_back(&job, row);
    }
  }
  const int64_t parts =
      ceil_div(kTasksForEachThread * pool.threads(), std::max<int64_t>(std::ssize(blocks), 1));
  pool.run(std::ssize(blocks) * parts, [&](int64_t task) {
    const auto [job, row] = blocks[task / parts];
    run_part(job->input, job->targets,
             {row, std::min(kBlockRows, job->input.rows - row), task % parts, parts});
  });
}

}  // namespace samebits
