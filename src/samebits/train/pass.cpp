#include "samebits/train/pass.h"

#include "samebits/base/checked.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

// A strip's rows are few enough to stay in the cache while they fill.
constexpr int64_t kStripColumns = 32;

}  // namespace

Tensor floats_in(const Tensor& given, const Shape& shape) {
  return given ? given.reshaped(shape) : Tensor(DType::kFloat32, shape);
}

Tensor transposed_matrices(const Context& context, const float* input, int64_t matrices,
                           int64_t rows, int64_t columns, const Tensor& memory) {
  Tensor output = floats_in(memory, {matrices * columns, rows});
  const int64_t strips = ceil_div(columns, kStripColumns);
  for_each_index(context.pool, matrices * strips, rows * kStripColumns, [&](int64_t task) {
    const int64_t corner = task / strips * rows * columns;
    const int64_t column = task % strips * kStripColumns;
    context.kernels.transpose_floats({input + corner + column, columns}, rows,
                                     std::min(kStripColumns, columns - column),
                                     output.data<float>() + corner + column * rows, rows);
  });
  return output;
}

GradientFactors::GradientFactors(const Context& context, const BackwardPass& pass,
                                 const Shape& other, std::vector<int64_t> part_widths)
    : context_(context),
      pass_(pass),
      part_widths_(std::move(part_widths)),
      gradient_rule_(OperandRule::of_gradient(pass.rule, pass.side)) {
  QTensor saved = pass.other;
  const bool is_float = saved.format().unpacked == DType::kFloat32;
  if (is_float ? saved.shape().count() != other.count()
               : saved.shape() != other || saved.granularity() != Granularity{0, {}}) {
    throw ValueError("the saved operand is ", saved.format().name, saved.shape(), "; it must be ",
                     other, " in float32, or in codes with a scale for each row");
  }
  if (is_float) {
    requantized_rule_ = OperandRule::of_requantized(pass.rule, pass.side);
    saved = QTensor::of_floats(
        rotated_inputs(context, rotation_for(pass.rule, other[1]), saved.codes().reshaped(other)));
  } else if (gradient_rule_.format != nullptr) {
    folded_ = saved.scale();
    saved = byte_codes(saved.format(), saved.codes(),
                       Tensor::filled(DType::kFloat32, {other[0]}, 1.0F), saved.zero_point());
  }
  other_ = {{saved}};
}

void GradientFactors::requantize(int64_t matrices) {
  const Tensor floats = other_.front().values.codes();
  const Tensor columns =
      transposed_matrices(context_, floats.data<float>(), matrices,
                          floats.shape()[0] / std::max<int64_t>(matrices, 1), floats.shape()[1]);
  other_ = quantize_parts(context_, columns, requantized_rule_, part_widths_);
}

void GradientFactors::make_alike() {
  const Format* other = needs_requantizing() ? requantized_rule_.format : &pass_.other.format();
  for (Operand& part : gradient_) {
    part.values = alike_to(context_, part.values, other);
  }
  for (Operand& part : other_) {
    part.values = alike_to(context_, part.values, gradient_rule_.format);
  }
}

void GradientFactors::set_transposed_gradient(int64_t rows, int64_t columns, const float* scales) {
  const auto fill = [&](int64_t first, int64_t count, float* to) {
    context_.kernels.transpose_floats({pass_.output_gradient.data<float>() + first, columns}, rows,
                                      count, to, rows);
    for (int64_t index = 0; scales != nullptr && index < count; ++index, to += rows) {
      context_.kernels.binary(Binary::kMul, to, 1, scales, 1, rows, to);
    }
  };
  set_gradient(RowSource{columns, rows, kStripColumns, fill});
}

void check_floats(const Tensor& x, const Shape& shape, const char* name) {
  if (x.dtype() != DType::kFloat32 || x.shape() != shape) {
    throw ValueError(name, " is ", x.dtype(), x.shape(), "; it must be float32", shape);
  }
}

}  // namespace samebits
