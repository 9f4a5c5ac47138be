#include "samebits/train/pass.h"

#include "samebits/base/checked.h"

namespace samebits {

namespace {

// A strip's rows are few enough to stay in the cache while they fill.
constexpr int64_t kStripColumns = 32;

void check_saved(const Operand& saved, const Shape& matrix) {
  const Shape parameters{matrix[0], 1};
  const bool has_codes =
      saved.values.dtype() == DType::kInt8 && saved.format != nullptr &&
      saved.scale.dtype() == DType::kFloat32 && saved.zero_point.dtype() == DType::kInt8 &&
      saved.scale.shape() == parameters && saved.zero_point.shape() == parameters;
  if (saved.values.count() != matrix.count() ||
      !(has_codes || saved.values.dtype() == DType::kFloat32)) {
    throw ValueError("the saved operand is ", saved.values.dtype(), saved.values.shape(),
                     "; it must be ", matrix, " in float32, or in int8 with parameters ",
                     parameters);
  }
}

}  // namespace

GradientFactors::GradientFactors(const Context& context, const BackwardPass& pass,
                                 const Shape& other)
    : context_(context), pass_(pass), other_(pass.other), other_tiles_(tiles_of(other[1], 0)) {
  check_saved(other_, other);
  other_.values = other_.values.reshaped(other);
  const bool quantizes_gradient = pass.gradient.format != nullptr;
  if (other_.values.dtype() == DType::kFloat32) {
    requantized_format_ = quantizes_gradient ? other_.format : nullptr;
    other_ = {other_.values};
  } else if (quantizes_gradient) {
    folded_ = std::exchange(other_.scale, {});
  }
}

void GradientFactors::requantize(const Tensor& columns, std::span<const Tile> tiles) {
  const Recipe recipe{.format = requantized_format_, .channelwise = pass_.gradient.channelwise};
  other_ = quantize_operand(context_, columns, recipe, tiles);
  other_tiles_.assign(tiles.begin(), tiles.end());
}

void GradientFactors::set_gradient(const Tensor& gradient, std::span<const Tile> tiles) {
  gradient_ = quantize_operand(context_, gradient, pass_.gradient, tiles, pass_.noise);
  make_alike(context_, gradient_, tiles, other_, other_tiles_);
}

void GradientFactors::set_gradient(const RowSource& gradient, std::span<const Tile> tiles) {
  gradient_ = quantize_operand(context_, gradient, pass_.gradient, tiles, pass_.noise);
  make_alike(context_, gradient_, tiles, other_, other_tiles_);
}

void GradientFactors::set_transposed_gradient(int64_t rows, int64_t columns, const float* scales,
                                              std::span<const Tile> tiles) {
  const auto fill = [&](int64_t first, int64_t count, float* to) {
    context_.kernels.transpose_floats({pass_.output_gradient.data<float>() + first, columns}, rows,
                                      count, to, rows);
    for (int64_t index = 0; scales != nullptr && index < count; ++index, to += rows) {
      context_.kernels.binary(Binary::kMul, to, 1, scales, 1, rows, to);
    }
  };
  set_gradient(RowSource{columns, rows, kStripColumns, fill}, tiles);
}

void check_floats(const Tensor& x, const Shape& shape, const char* name) {
  if (x.dtype() != DType::kFloat32 || x.shape() != shape) {
    throw ValueError(name, " is ", x.dtype(), x.shape(), "; it must be float32", shape);
  }
}

Tensor transposed_matrices(const Context& context, const float* input, int64_t matrices,
                           int64_t rows, int64_t columns) {
  Tensor output(DType::kFloat32, {matrices * columns, rows});
  const int64_t strips = ceil_div(columns, kStripColumns);
  context.pool.for_ranges(matrices * strips, rows * kStripColumns, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t corner = task / strips * rows * columns;
      const int64_t column = task % strips * kStripColumns;
      context.kernels.transpose_floats({input + corner + column, columns}, rows,
                                       std::min(kStripColumns, columns - column),
                                       output.data<float>() + corner + column * rows, rows);
    }
  });
  return output;
}

}  // namespace samebits
