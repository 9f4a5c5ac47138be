#include "samebits/train/product.h"

#include <cmath>

#include "samebits/ops/matmul/packed_weight.h"
#include "samebits/ops/matmul/product_parts.h"
#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

// int32 holds this many products of codes, whatever their zero points.
constexpr int64_t kChunkDepth = 32768;
constexpr int64_t kGroupsPerThread = 4;

template <typename T>
WeightView<T> view_of(const Factor& factor) {
  const int64_t stride = factor.operand->shape()[1];
  const T* corner =
      factor.operand->storage().data<T>() + factor.first_row * stride + factor.first_column;
  return {corner, factor.depth, factor.rows, factor.is_transposed ? stride : 1,
          factor.is_transposed ? 1 : stride};
}

int64_t parameter_of(const Factor& factor, int64_t row) {
  const Shape& groups = factor.operand->scale().shape();
  return (factor.first_row + row) * (groups.rank() == 2 ? groups[1] : 1) + factor.first_tile;
}

float scale_of(const Factor& factor, int64_t row) {
  return factor.is_transposed ? 1
                              : factor.operand->scale().data<float>()[parameter_of(factor, row)];
}

int32_t zero_of(const Factor& factor, int64_t row) {
  return factor.is_transposed
             ? 0
             : factor.operand->zero_point().data<int8_t>()[parameter_of(factor, row)];
}

const int8_t* depth_zeros_of(const Factor& factor) {
  return factor.operand->zero_point().data<int8_t>() + factor.first_row;
}

bool has_depth_zeros(const Factor& factor) {
  return factor.is_transposed &&
         std::count(depth_zeros_of(factor), depth_zeros_of(factor) + factor.depth, 0) !=
             factor.depth;
}

PackedWeight pack(const Context& context, const Factor& factor) {
  Tensor scales(DType::kFloat32, {factor.rows});
  Tensor zero_points(DType::kInt8, {factor.rows});
  bool has_zero_points = false;
  for (int64_t row = 0; row < factor.rows; ++row) {
    scales.data<float>()[row] = scale_of(factor, row);
    zero_points.data<int8_t>()[row] = static_cast<int8_t>(zero_of(factor, row));
    has_zero_points |= zero_of(factor, row) != 0;
  }
  static const Format& int8 = format_of(DType::kInt8);
  const auto [codes, depth, rows, depth_stride, row_stride] = view_of<int8_t>(factor);
  return {context,
          {codes, depth, rows, depth_stride, row_stride},
          Quantization::as_stored(int8, {{rows, depth}, {0, {}}}, scales,
                                  has_zero_points ? zero_points : Tensor()),
          0,
          InputTiles{}};
}

void multiply_block(const Factor& a, const PackedWeight& matrix, const ProductPart& part,
                    const ProductOutput& output) {
  const auto [column, columns] = part.columns_of(matrix.columns());
  const WeightView<int8_t> codes = view_of<int8_t>(a);
  CodeBlock block(part.rows, a.depth);
  for (int64_t index = 0; index < part.rows; ++index) {
    const int64_t row = part.row + index;
    flip_signs(reinterpret_cast<const uint8_t*>(codes.data + row * codes.column_stride), a.depth,
               block.row(index));
    block.parameters(index) = {scale_of(a, row), zero_of(a, row) + kCodeOffset};
  }
  block.seal();
  matrix.multiply(block, 0, column, columns, output);
}

// One tile of a product whose sums the kernel cannot finish by itself.
class TileProduct {
 public:
  TileProduct(const Context& context, const Factor& a, const Factor& b)
      : kernels_(context.kernels), a_(a), b_(b), has_depth_zeros_(has_depth_zeros(b)) {
    for (const Tile& chunk : tiles_of(a.depth, kChunkDepth)) {
      chunks_.push_back(pack(context, b.with_depth(chunk.first, chunk.count)));
    }
  }

  // `output` starts at the part's corner, and `sums` has room for the part.
  void add_to(const ProductPart& part, int32_t* sums, float* output, int64_t stride) const {
    const auto [column, columns] = part.columns_of(b_.rows);
    const bool is_wide = chunks_.size() > 1 || has_depth_zeros_;
    std::vector<int64_t> totals(is_wide ? part.rows * columns : 0);
    for (int64_t chunk = 0; chunk < std::ssize(chunks_); ++chunk) {
      multiply_block(a_.with_depth(chunk * kChunkDepth, chunks_[chunk].depth()), chunks_[chunk],
                     part, ProductOutput(sums, columns));
      std::transform(totals.begin(), totals.end(), sums, totals.begin(), std::plus<>());
    }
    const float* scales = chunks_.front().scales().data() + column;
    for (int64_t index = 0; index < part.rows; ++index) {
      const float scale = scale_of(a_, part.row + index);
      float* y = output + index * stride;
      if (!is_wide) {
        kernels_.add_scaled_sums(sums + index * columns, columns, scale, scales, y);
        continue;
      }
      const int64_t excess = has_depth_zeros_ ? product_with_depth_zeros(part.row + index) : 0;
      for (int64_t i = 0; i < columns; ++i) {
        y[i] = std::fma(static_cast<float>(totals[index * columns + i] - excess), scale * scales[i],
                        y[i]);
      }
    }
  }

 private:
  int64_t product_with_depth_zeros(int64_t row) const {
    const WeightView<int8_t> codes = view_of<int8_t>(a_);
    const int8_t* zeros = depth_zeros_of(b_);
    const int64_t own_zero = zero_of(a_, row);
    int64_t sum = 0;
    for (int64_t k = 0; k < a_.depth; ++k) {
      sum += (codes.at(k, row) - own_zero) * zeros[k];
    }
    return sum;
  }

  const Kernels& kernels_;
  Factor a_;
  Factor b_;
  bool has_depth_zeros_;
  std::vector<PackedWeight> chunks_;
};

void multiply_tiles(const Context& context, const Factor& a, const Factor& b, int64_t tile_size,
                    float* output, int64_t stride) {
  std::vector<TileProduct> tiles;
  for (const Tile& tile : tiles_of(a.depth, tile_size)) {
    tiles.emplace_back(context, a.with_depth(tile.first, tile.count),
                       b.with_depth(tile.first, tile.count));
  }
  for_each_product_part(context.pool, a.rows, a.depth, b.rows, [&](const ProductPart& part) {
    const auto [column, columns] = part.columns_of(b.rows);
    std::vector<int32_t> sums(part.rows * columns);
    for (const TileProduct& tile : tiles) {
      tile.add_to(part, sums.data(), output + part.row * stride + column, stride);
    }
  });
}

void multiply_floats(const Context& context, const Factor& a, const Factor& b, float* output,
                     int64_t stride) {
  const WeightView<float> input = view_of<float>(a);
  const PackedWeight matrix(context, view_of<float>(b));
  for_each_product_part(context.pool, a.rows, a.depth, b.rows, [&](const ProductPart& part) {
    const auto [column, columns] = part.columns_of(b.rows);
    matrix.multiply({input.data + part.row * input.column_stride, input.column_stride}, part.rows,
                    column, columns,
                    {.output = output + part.row * stride + column, .output_stride = stride});
  });
}

}  // namespace

Factor Factor::of(const QTensor& operand) {
  return {&operand, operand.shape()[0], operand.shape()[1]};
}

Factor Factor::transposed(const QTensor& operand) {
  return {&operand, operand.shape()[1], operand.shape()[0], true};
}

Factor Factor::with_rows(int64_t first, int64_t count) const {
  Factor part = *this;
  (is_transposed ? part.first_column : part.first_row) += first;
  part.rows = count;
  return part;
}

Factor Factor::with_depth(int64_t first, int64_t count) const {
  Factor part = *this;
  (is_transposed ? part.first_row : part.first_column) += first;
  part.depth = count;
  part.first_tile = part.first_column / operand->granularity().tile_size.value_or(INT64_MAX);
  return part;
}

QTensor alike_to(const Context& context, const QTensor& operand, const Format* other) {
  const bool are_integers = operand.format().is_integer() && has_integer_bytes(other);
  return are_integers || operand.format().is_plain()
             ? operand
             : QTensor::of_floats(dequantize(context, operand));
}

void multiply(const Context& context, const Factor& a, const Factor& b, float* output,
              int64_t output_stride) {
  const int64_t tile_size = a.operand->granularity().tile_size.value_or(0);
  if (a.rows == 0 || b.rows == 0) {
    return;
  }
  if (a.depth > 0 && !a.operand->format().is_integer()) {
    multiply_floats(context, a, b, output, output_stride);
  } else if (a.depth > 0 && tile_size == 0 && !has_depth_zeros(b)) {
    const PackedWeight matrix = pack(context, b);
    const ProductOutput whole(Epilogue{.output = output, .output_stride = output_stride});
    for_each_product_part(context.pool, a.rows, a.depth, b.rows, [&](const ProductPart& part) {
      multiply_block(a, matrix, part, whole.from(part.row, part.columns_of(b.rows).first));
    });
  } else {
    for (int64_t row = 0; row < a.rows; ++row) {
      std::fill_n(output + row * output_stride, b.rows, 0.0F);
    }
    if (a.depth > 0) {
      multiply_tiles(context, a, b, tile_size, output, output_stride);
    }
  }
}

void for_each_group(const Context& context, int64_t groups, FunctionRef<void(int64_t)> body) {
  if (groups >= kGroupsPerThread * context.pool.threads()) {
    context.pool.run(groups, body);
    return;
  }
  for (int64_t group = 0; group < groups; ++group) {
    body(group);
  }
}

}  // namespace samebits
