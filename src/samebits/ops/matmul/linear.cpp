#include "samebits/ops/matmul/linear.h"

#include "samebits/base/memory.h"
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
  int8_.emplace_back(context, weights, scales);
}

Linear::Linear(const Context& context, const TiledWeights& weights, int64_t tile_size,
               RowScaling scaling, const float* bias)
    : Linear(context.kernels, weights.depth, weights.rows(), bias) {
  if (weights.is_nibbles() && tile_size == kInt4Group && depth_ % kInt4Group == 0 &&
      scaling == RowScaling::kSymmetric) {
    int4_.emplace(context, weights);
    return;
  }
  Tensor codes = weights.codes;
  if (weights.is_nibbles() || codes.dtype() != DType::kInt8) {
    codes = Tensor(DType::kInt8, {columns_, depth_});
    for (int64_t row = 0; row < columns_; ++row) {
      weights.read_row(row, codes.data<int8_t>() + row * depth_);
    }
  }
  std::vector<float> scales(columns_);
  std::vector<int32_t> zero_points(columns_);
  for (int64_t k = 0; k < depth_; k += tile_size) {
    for (int64_t row = 0; row < columns_; ++row) {
      scales[row] = weights.scale_at(row, k);
      zero_points[row] = weights.zero_point_at(row, k);
    }
    int8_.emplace_back(context,
                       WeightView<int8_t>{codes.data<int8_t>() + k, std::min(tile_size, depth_ - k),
                                          columns_, 1, depth_},
                       scales.data(), zero_points.data());
  }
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
  layer.int8_.emplace_back(context,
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
  run(pool, {input.data<float>(), x.shape().count(0, x.rank() - 1), scaling}, {&target, 1});
  return output;
}

const Int8Matrix& Linear::int8_weights() const {
  if (int8_.size() != 1) {
    throw TypeError(
        "x is a QTensor and the weight is float; quantize the weight, or pass x.dequantize()");
  }
  return int8_.front();
}

void Linear::multiply_codes(ThreadPool& pool, const QTensor& x, const ProductOutput& output) const {
  const Int8Matrix& weights = int8_weights();
  const CodeGrid grid = CodeGrid::of(x, "x");
  const Tensor codes = unsigned_codes(x.codes());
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
  const Quantization result(output.format(), {output_shape(x.shape()), {}}, output.scale(),
                            output.zero_point());
  const Requantizer requantizer(CodeGrid::of(x, "x").scale, int8_weights().scales(),
                                bias_.empty() ? Tensor() : Tensor::of(bias_),
                                CodeGrid::of(output, "the output"), int8_weights().largest_sum());
  Tensor storage(DType::kUInt8, {result.shape().count()});
  multiply_codes(pool, x, {storage.data<uint8_t>(), columns_, requantizer});
  if (output.format().is_signed()) {
    flip_signs(storage.data<uint8_t>(), storage.count(), storage.data<uint8_t>());
  }
  return {result, storage};
}

GroupBlock Linear::quantize_groups(const LinearRows& input, const ProductPart& part) const {
  GroupBlock groups(*kernels_, part.rows, depth_);
  thread_local ReusedBuffer buffer;
  auto* smoothed = reinterpret_cast<float*>(buffer.reserve(bytes_of(DType::kFloat32, {depth_})));
  for (int64_t row = 0; row < part.rows; ++row) {
    const float* x = input.x + (part.row + row) * depth_;
    for (const auto& [function, vector] :
         {std::pair(Binary::kSub, input.shift), std::pair(Binary::kMul, input.gain)}) {
      if (vector != nullptr) {
        kernels_->binary(function, x, 1, vector, 1, depth_, smoothed);
        x = smoothed;
      }
    }
    groups.quantize_row(row, x);
  }
  return groups;
}

std::span<CodeBlock> Linear::quantize_tiles(const LinearRows& input,
                                            const ProductPart& part) const {
  const int64_t tile_size = int8_.front().depth();
  const int64_t bytes = CodeBlock::bytes_for(part.rows, tile_size);
  std::byte* scratch = thread_scratch(bytes * std::ssize(int8_));
  thread_local std::vector<CodeBlock> tiles;
  tiles.clear();
  for (const Int8Matrix& tile : int8_) {
    tiles.emplace_back(*kernels_, part.rows, tile.depth(), scratch + bytes * std::ssize(tiles));
  }
  for (int64_t index = 0; index < std::ssize(tiles); ++index) {
    const int64_t k = index * tile_size;
    const auto from_k = [k](const float* vector) {
      return vector != nullptr ? vector + k : vector;
    };
    CodeBlock& tile = tiles[index];
    kernels_->quantize_rows({input.x + part.row * depth_ + k, depth_, part.rows,
                             int8_[index].depth(), from_k(input.shift), from_k(input.gain),
                             input.scaling, tile.row(0), tile.stride(), &tile.parameters(0)});
    tile.seal();
  }
  return tiles;
}

void Linear::multiply_tiles(std::span<CodeBlock> tiles, int64_t column, int64_t columns,
                            const ProductOutput& output) const {
  // Several tiles go over a strip of the output while it is in the cache.
  constexpr int64_t kStrip = 128;
  const int64_t strip = tiles.size() == 1 ? columns : kStrip;
  for (int64_t done = 0; done < columns; done += strip) {
    const Epilogue whole = output.from(0, done).floats();
    for (size_t tile = 0; tile < tiles.size(); ++tile) {
      Epilogue own = tile + 1 == tiles.size()
                         ? whole
                         : Epilogue{.output = whole.output, .output_stride = whole.output_stride};
      own.earlier_tiles = tile > 0 ? whole.output : nullptr;
      tiles[tile].multiply(int8_[tile], column + done, std::min(strip, columns - done),
                           ProductOutput(own));
    }
  }
}

void Linear::run(ThreadPool& pool, const LinearRows& input, std::span<const LinearTarget> targets) {
  int64_t all_columns = 0;
  for (const LinearTarget& target : targets) {
    all_columns += target.layer->columns_;
  }
  const Linear& first = *targets.front().layer;
  const Kernels& kernels = *first.kernels_;
  const int64_t depth = first.depth_;
  for_each_product_part(pool, input.rows, depth, all_columns, [&](const ProductPart& part) {
    std::span<CodeBlock> tiles;
    std::optional<GroupBlock> groups;
    if (first.int4_) {
      groups.emplace(first.quantize_groups(input, part));
    } else if (!first.int8_.empty()) {
      tiles = first.quantize_tiles(input, part);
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
      if (groups) {
        layer.int4_.value().multiply(*groups, column, columns, output.floats());
      } else if (!tiles.empty()) {
        layer.multiply_tiles(tiles, column, columns, output);
      } else {
        kernels.float_product({input.x + part.row * depth, depth, part.rows, depth,
                               layer.float_panels_.data<float>() + column * depth, columns,
                               output.floats()});
      }
    }
  });
}

}  // namespace samebits
