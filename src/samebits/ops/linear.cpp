#include "samebits/ops/linear.h"

#include <array>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

// Threads get columns in whole tiles of the widest backend, and rows in whole spill vectors.
constexpr int64_t kColumnUnit = 64;
constexpr int64_t kRowUnit = 8;
constexpr int64_t kMinTaskProducts = int64_t{1} << 17;
constexpr int64_t kBlocksThatBalance = 4;

struct Split {
  int64_t block_rows;
  int64_t blocks;
  int64_t column_parts;
};

// Splitting columns repeats the quantizing, so it only evens out a small number of row blocks.
Split split_work(int64_t rows, int64_t depth, int64_t columns, int64_t threads) {
  const int64_t block_rows = round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), kRowUnit);
  const int64_t blocks = ceil_div(rows, block_rows);
  const int64_t even =
      blocks >= kBlocksThatBalance * threads ? 1 : threads / std::gcd(blocks, threads);
  const int64_t worthwhile =
      std::min(block_rows * depth * columns / kMinTaskProducts, ceil_div(columns, kColumnUnit));
  return {block_rows, blocks, std::clamp<int64_t>(worthwhile, 1, even)};
}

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

void check_quantization(const QTensor& weight) {
  const auto& [axis, tile_size] = weight.grouping().granularity();
  if (weight.type().bits > 8) {
    throw TypeError("weight is ", weight.type().name,
                    "; a linear layer takes codes of 8 bits or fewer");
  }
  if (tile_size || axis.value_or(0) != 0) {
    throw ValueError("weight has ", tile_size ? concat("tile_size ", *tile_size) : "axis 1",
                     "; a linear layer takes one scale, or one for each output (axis=0)");
  }
  if (weight.has_float_zero_point()) {
    throw TypeError("weight has float zero points; a linear layer takes integer ones");
  }
}

}  // namespace

// A block of the input's rows, prepared once and then multiplied by any columns of any layer.
class Linear::Block {
 public:
  Block(const Linear& layer, const float* input, int64_t first_row, int64_t rows,
        RowScaling scaling)
      : kernels_(*layer.kernels_),
        input_(input + first_row * layer.depth_),
        first_row_(first_row),
        rows_(rows),
        depth_(layer.depth_) {
    if (!layer.float_panels_) {
      quantize_rows(scaling);
    }
  }

  void multiply(const LinearTarget& target, int64_t column, int64_t columns) const {
    const Linear& layer = *target.layer;
    const int64_t corner = first_row_ * layer.columns_ + column;
    const Epilogue epilogue{layer.bias_.empty() ? nullptr : &layer.bias_[column],
                            target.residual == nullptr ? nullptr : target.residual + corner,
                            target.activation, target.output + corner, layer.columns_};
    if (layer.float_panels_) {
      kernels_.float_product({input_, depth_, rows_, depth_,
                              layer.float_panels_.data<float>() + column * depth_, columns,
                              epilogue});
    } else if (layer.int8_chunks_.size() == 1 && layer.zero_points_.empty()) {
      kernels_.int8_product(product(layer, 0, column, columns, epilogue));
    } else {
      for (int64_t done = 0; done < columns; done += kColumnUnit) {
        multiply_wide(layer, column, done, std::min(kColumnUnit, columns - done), epilogue);
      }
    }
  }

 private:
  void quantize_rows(RowScaling scaling) {
    // An odd number of cache lines keeps the rows out of each other's cache sets.
    code_stride_ = (ceil_div(depth_, kAlignment) | 1) * kAlignment;
    BlockLayout layout;
    const auto codes = layout.add<uint8_t>(rows_ * code_stride_);
    const auto pairs =
        layout.add<int32_t>(kernels_.pairs_saturate ? pair_rows() * code_stride_ / 2 : 0);
    std::byte* scratch = thread_scratch(layout.bytes());
    codes_ = codes.in(scratch);
    code_pairs_ = pairs.in(scratch);
    for (int64_t row = 0; row < rows_; ++row) {
      uint8_t* to = codes_ + row * code_stride_;
      row_parameters_[row] = kernels_.quantize_row(input_ + row * depth_, depth_, scaling, to);
      std::fill(to + depth_, to + code_stride_, kCodeOffset);
    }
    if (kernels_.pairs_saturate) {
      kernels_.transpose_code_pairs(codes_, code_stride_, rows_, code_pairs_);
    }
  }

  int64_t pair_rows() const { return round_up(rows_, kRowUnit); }

  Int8Product product(const Linear& layer, int64_t chunk, int64_t column, int64_t columns,
                      const Epilogue& epilogue) const {
    const Int8Panels& packed = layer.int8_chunks_[chunk];
    const int64_t k = chunk * kMaxInt8Depth;
    return {
        .codes = codes_ + k,
        .code_stride = code_stride_,
        .row_parameters = row_parameters_.data(),
        .rows = rows_,
        .quads = packed.quads,
        .panels = packed.panels.data<int8_t>() + column * packed.quads * kQuad,
        .columns = columns,
        .column_offsets = &packed.column_offsets[column],
        .column_sums = &packed.column_sums[column],
        .column_scales = &layer.scales_[column],
        .spill_starts = &packed.spill_starts[column / kPanelColumns],
        .spills = packed.spills.data(),
        .spill_columns = packed.spill_columns.data(),
        .code_pairs = kernels_.pairs_saturate ? code_pairs_ + k / 2 * pair_rows() : nullptr,
        .sums = nullptr,
        .epilogue = epilogue,
    };
  }

  // For sums that may not fit in int32: a very deep layer, or weights with zero points.
  void multiply_wide(const Linear& layer, int64_t base, int64_t offset, int64_t columns,
                     const Epilogue& epilogue) const {
    const int64_t column = base + offset;
    std::array<int64_t, kBlockRows * kColumnUnit> totals{};
    std::array<int32_t, kBlockRows * kColumnUnit> sums{};
    for (int64_t chunk = 0; chunk < std::ssize(layer.int8_chunks_); ++chunk) {
      Int8Product raw = product(layer, chunk, column, columns, epilogue);
      raw.sums = sums.data();
      raw.epilogue.output_stride = kColumnUnit;
      kernels_.int8_product(raw);
      std::transform(sums.begin(), sums.begin() + rows_ * kColumnUnit, totals.begin(),
                     totals.begin(), std::plus<>());
    }
    for (int64_t row = 0; row < rows_; ++row) {
      const uint8_t* codes = codes_ + row * code_stride_;
      const int64_t code_sum =
          std::accumulate(codes, codes + depth_, -row_parameters_[row].zero_point * depth_);
      const int64_t start = row * epilogue.output_stride + offset;
      float* y = epilogue.output + start;
      for (int64_t i = 0; i < columns; ++i) {
        const int64_t zero_point = layer.zero_points_.empty() ? 0 : layer.zero_points_[column + i];
        y[i] = static_cast<float>(totals[row * kColumnUnit + i] - zero_point * code_sum) *
               (row_parameters_[row].scale * layer.scales_[column + i]);
      }
      if (epilogue.bias != nullptr) {
        kernels_.binary(Binary::kAdd, y, 1, epilogue.bias + offset, 1, columns, y);
      }
      kernels_.unary(epilogue.activation, y, columns, y);
      if (epilogue.residual != nullptr) {
        kernels_.binary(Binary::kAdd, y, 1, epilogue.residual + start, 1, columns, y);
      }
    }
  }

  const Kernels& kernels_;
  const float* input_;
  int64_t first_row_;
  int64_t rows_;
  int64_t depth_;
  int64_t code_stride_ = 0;
  uint8_t* codes_ = nullptr;
  int32_t* code_pairs_ = nullptr;
  std::array<RowQuantization, kBlockRows> row_parameters_{};
};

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
  scales_.assign(scales, scales + columns_);
  scales_.resize(round_up(columns_, kPanelColumns));
  for (int64_t k = 0; k < depth_; k += kMaxInt8Depth) {
    WeightView<int8_t> chunk = weights;
    chunk.data += k * weights.depth_stride;
    chunk.depth = std::min(kMaxInt8Depth, depth_ - k);
    int8_chunks_.push_back(pack_int8_panels(context, chunk));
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
  check_quantization(weight);
  const int64_t columns = weight.shape()[0];
  const int64_t depth = weight.shape()[1];
  Tensor codes = int_repr(weight);
  // uint8 becomes int8 by moving the codes and the zero point down together.
  const int32_t shift = weight.type().highest > INT8_MAX ? kCodeOffset : 0;
  if (shift != 0) {
    codes = codes.clone();
    std::for_each_n(codes.data<uint8_t>(), codes.count(),
                    [](uint8_t& code) { code ^= kCodeOffset; });
  }
  std::vector<float> scales(columns);
  std::vector<int32_t> zero_points(columns);
  for (int64_t column = 0; column < columns; ++column) {
    const int64_t group = weight.scale().rank() == 0 ? 0 : column;
    scales[column] = weight.scale().data<float>()[group];
    zero_points[column] = weight.zero_point().data<int32_t>()[group] - shift;
  }
  Linear layer(context, WeightView<int8_t>{codes.data<int8_t>(), depth, columns, 1, depth},
               scales.data(), checked_bias(context, bias, columns).data<float>());
  if (std::count(zero_points.begin(), zero_points.end(), 0) != columns) {
    layer.zero_points_ = std::move(zero_points);
  }
  return layer;
}

Tensor Linear::operator()(ThreadPool& pool, const Tensor& x, RowScaling scaling) const {
  if (x.rank() == 0 || x.shape().back() != depth_) {
    throw ValueError("x has shape ", x.shape(), "; a weight of shape ", Shape{columns_, depth_},
                     " needs a last axis of ", depth_);
  }
  const Tensor input = as_float32({*kernels_, pool}, x, "x");
  Shape shape = x.shape();
  shape[shape.rank() - 1] = columns_;
  Tensor output(DType::kFloat32, shape);
  const LinearTarget target{this, Unary::kIdentity, nullptr, output.data<float>()};
  run(pool, input.data<float>(), shape.count(0, shape.rank() - 1), scaling, {&target, 1});
  return output;
}

void Linear::run(ThreadPool& pool, const float* input, int64_t rows, RowScaling scaling,
                 std::span<const LinearTarget> targets) {
  int64_t all_columns = 0;
  for (const LinearTarget& target : targets) {
    all_columns += target.layer->columns_;
  }
  if (rows == 0 || all_columns == 0) {
    return;
  }
  const Linear& first = *targets.front().layer;
  const Split split = split_work(rows, first.depth_, all_columns, pool.threads());
  pool.run(split.blocks * split.column_parts, [&](int64_t task) {
    const int64_t row = task / split.column_parts * split.block_rows;
    const int64_t part = task % split.column_parts;
    const Block block(first, input, row, std::min(split.block_rows, rows - row), scaling);
    for (const LinearTarget& target : targets) {
      const int64_t columns = target.layer->columns_;
      const int64_t units = ceil_div(columns, kColumnUnit);
      const int64_t begin = units * part / split.column_parts * kColumnUnit;
      const int64_t end = std::min(columns, units * (part + 1) / split.column_parts * kColumnUnit);
      if (begin < end) {
        block.multiply(target, begin, end - begin);
      }
    }
  });
}

}  // namespace samebits
