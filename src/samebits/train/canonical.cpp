#include "samebits/train/canonical.h"

#include "samebits/base/float_mode.h"
#include "samebits/base/recycling.h"
#include "samebits/ops/quantize.h"
#include "samebits/train/convolution.h"
#include "samebits/train/dot.h"
#include "samebits/train/noise.h"

namespace samebits {

namespace {

std::vector<int64_t> group_sizes(const CanonicalProduct& product, const Tensor& sizes) {
  const int64_t groups = product.rhs_shape[0];
  std::vector<int64_t> each(sizes ? sizes.count() : groups);
  for (int64_t group = 0; group < std::ssize(each); ++group) {
    each[group] = sizes ? sizes.integer_at(group) : product.lhs_shape[0] / groups;
  }
  return each;
}

// A dot's rhs as [G, N, K].
Tensor outputs_first(const Context& context, const CanonicalProduct& product, const Tensor& rhs) {
  if (!product.is_transposed) {
    return rhs;
  }
  const Shape& shape = product.rhs_shape;
  check_floats(rhs, {shape[0], shape[2], shape[1]}, "rhs");
  return transposed_matrices(context, rhs.data<float>(), shape[0], shape[2], shape[1])
      .reshaped(shape);
}

Tensor copied_to(const Tensor& memory, const Tensor& x) {
  Tensor copy = floats_in(memory, x.shape());
  std::copy_n(x.data(), x.bytes(), copy.data());
  return copy;
}

ForwardPass round_table(const Context& context, const Rule& rule, const Tensor& table,
                        const Tensor& memory) {
  const Rotation rotation = rotation_for(rule, table.shape().back());
  const Operand rows = quantize_operand(context, rotated_weight(context, rotation, table),
                                        OperandRule::of_forward(rule, Side::kRhs));
  Tensor output = copied_to(memory, dequantize(context, rows.values));
  turn_back(context, rotation, output);
  return {output, {QTensor::of_floats(output)}, rows};
}

Tensor table_gradient(const Context& context, const BackwardPass& pass) {
  const Rotation rotation = pass.mask ? rotation_for(pass.rule, pass.shape.back()) : Rotation();
  Tensor result = copied_to(pass.result, rotated_weight(context, rotation, pass.output_gradient));
  clip_gradient(context, pass.mask, result);
  turn_back(context, rotation, result);
  return result.reshaped(pass.shape);
}

}  // namespace

ForwardPass CanonicalProduct::forward(const Context& context, const Tensor& lhs, const Tensor& rhs,
                                      const Tensor& sizes, const Tensor& act_range,
                                      const ForwardMemory& memory) const {
  const StandardFloatMode mode;
  const RecyclingScope recycling;
  if (is_table()) {
    check_floats(rhs, rhs_shape, "the table");
    return round_table(context, rule, rhs, memory.output);
  }
  if (is_conv()) {
    return conv_forward(context, lhs, rhs, ConvGeometry::of(lhs_shape, rhs_shape, geometry), rule,
                        act_range, memory);
  }
  return dot_forward(context, lhs, outputs_first(context, *this, rhs), group_sizes(*this, sizes),
                     rule, act_range, memory);
}

Tensor CanonicalProduct::backward(const Context& context, Side side, const Tensor& gradient,
                                  const SavedOperand& saved, const Tensor& sizes, const Tensor& key,
                                  const Tensor& memory) const {
  const StandardFloatMode mode;
  const RecyclingScope recycling;
  const bool is_lhs = side == Side::kLhs;
  const Format* format = is_lhs ? rule.weight_format : rule.act_format;
  const bool transposes_result = is_transposed && !is_lhs;
  BackwardPass pass{
      rule,
      side,
      is_lhs ? lhs_shape : rhs_shape,
      saved.mask,
      gradient,
      format != nullptr && saved.scale && saved.zero_point
          ? byte_codes(*format, saved.values, saved.scale, saved.zero_point)
          : QTensor::of_floats(is_lhs ? outputs_first(context, *this, saved.values) : saved.values),
      {},
      transposes_result ? Tensor() : memory};
  if (key) {
    pass.noise = noise_key(std::span(key.data<int32_t>(), key.bytes() / sizeof(int32_t)),
                           static_cast<uint32_t>(side));
  }
  if (is_table()) {
    check_floats(gradient, {rhs_shape[1], rhs_shape[2]}, "the gradient");
    return table_gradient(context, pass);
  }
  if (is_conv()) {
    return conv_backward(context, pass, ConvGeometry::of(lhs_shape, rhs_shape, geometry));
  }
  const Tensor result = dot_backward(context, pass, group_sizes(*this, sizes));
  return transposes_result ? transposed_matrices(context, result.data<float>(), rhs_shape[0],
                                                 rhs_shape[1], rhs_shape[2], memory)
                           : result;
}

}  // namespace samebits
