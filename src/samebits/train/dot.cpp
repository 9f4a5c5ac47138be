#include "samebits/train/dot.h"

#include "samebits/base/float_mode.h"
#include "samebits/base/recycling.h"

namespace samebits {

namespace {

struct Groups {
  Groups(std::span<const int64_t> group_sizes, int64_t rows) : sizes(group_sizes) {
    for (const int64_t size : sizes) {
      if (size < 0) {
        throw ValueError("group_sizes[", starts.size(), "] is ", size, "; it cannot be negative");
      }
      if (size > rows - used_rows) {
        throw ValueError("group_sizes is [", join(sizes), "], which adds up to more than the ",
                         rows, " rows of lhs");
      }
      starts.push_back(used_rows);
      used_rows += size;
    }
  }

  int64_t count() const { return std::ssize(sizes); }
  int64_t group_of(int64_t row) const {
    return std::upper_bound(starts.begin(), starts.end(), row) - starts.begin() - 1;
  }

  void clear_unused(Tensor& matrix) const {
    std::fill(matrix.data<float>() + used_rows * matrix.shape()[1],
              matrix.data<float>() + matrix.count(), 0.0F);
  }

  Tensor without_unused(const Tensor& matrix) const {
    if (used_rows == matrix.shape()[0]) {
      return matrix;
    }
    Tensor copy = matrix.clone();
    clear_unused(copy);
    return copy;
  }

  std::span<const int64_t> sizes;
  std::vector<int64_t> starts;
  int64_t used_rows = 0;
};

// Each group of a's rows times factor_for(group), which has `columns` rows.
Tensor multiply_groups(const Context& context, const Groups& groups, const QTensor& a,
                       FunctionRef<Factor(int64_t)> factor_for, int64_t columns,
                       const Tensor& memory) {
  Tensor output = floats_in(memory, {a.shape()[0], columns});
  for_each_group(context, groups.count(), [&](int64_t group) {
    multiply(context, Factor::of(a).with_rows(groups.starts[group], groups.sizes[group]),
             factor_for(group), output.data<float>() + groups.starts[group] * columns, columns);
  });
  groups.clear_unused(output);
  return output;
}

Tensor lhs_gradient(const Context& context, const BackwardPass& pass, const Groups& groups) {
  const int64_t columns = pass.output_gradient.shape()[1];
  const int64_t depth = pass.shape[1];
  GradientFactors factors(context, pass, {groups.count() * columns, depth}, {columns});
  if (factors.needs_requantizing()) {
    factors.requantize(groups.count());
  }
  const auto fold = [&](int64_t row, int64_t /*one*/, float* to) {
    if (row >= groups.used_rows) {
      std::fill_n(to, columns, 0.0F);
      return;
    }
    context.kernels.binary(Binary::kMul, pass.output_gradient.data<float>() + row * columns, 1,
                           factors.folded_scales() + groups.group_of(row) * columns, 1, columns,
                           to);
  };
  if (factors.folded_scales() != nullptr) {
    factors.set_gradient(RowSource{pass.shape[0], columns, 1, fold});
  } else {
    factors.set_gradient(groups.without_unused(pass.output_gradient));
  }
  const QTensor& weights = factors.other().front().values;
  const auto weights_of = [&](int64_t group) {
    return factors.needs_requantizing()
               ? Factor::of(weights).with_rows(group * depth, depth)
               : Factor::transposed(weights).with_depth(group * columns, columns);
  };
  return multiply_groups(context, groups, factors.gradient().front().values, weights_of, depth,
                         pass.result);
}

Tensor rhs_gradient(const Context& context, const BackwardPass& pass, const Groups& groups) {
  const int64_t rows = pass.output_gradient.shape()[0];
  const int64_t columns = pass.shape[1];
  const int64_t depth = pass.shape[2];
  GradientFactors factors(context, pass, {rows, depth}, {groups.sizes.begin(), groups.sizes.end()});
  if (factors.needs_requantizing()) {
    factors.requantize(1);
  }
  factors.set_transposed_gradient(rows, columns, factors.folded_scales());

  Tensor output = floats_in(pass.result, pass.shape);
  for_each_group(context, groups.count(), [&](int64_t group) {
    const auto cut = [&](const Factor& whole) {
      return whole.with_depth(groups.starts[group], groups.sizes[group]);
    };
    const auto part_of = [&](const std::vector<Operand>& parts) {
      return parts.size() == 1 ? cut(Factor::of(parts[0].values)) : Factor::of(parts[group].values);
    };
    multiply(context, part_of(factors.gradient()),
             factors.needs_requantizing() ? part_of(factors.other())
                                          : cut(Factor::transposed(factors.other()[0].values)),
             output.data<float>() + group * columns * depth, depth);
  });
  return output;
}

}  // namespace

ForwardPass dot_forward(const Context& context, const Tensor& lhs, const Tensor& rhs,
                        std::span<const int64_t> group_sizes, const Rule& rule,
                        const Tensor& act_range, const ForwardMemory& memory) {
  const StandardFloatMode mode;
  const RecyclingScope recycling;
  if (lhs.rank() != 2 || rhs.rank() != 3) {
    throw ValueError("lhs has shape ", lhs.shape(), " and rhs ", rhs.shape(),
                     "; they must be [M, K] and [G, N, K]");
  }
  const Groups groups(group_sizes, lhs.shape()[0]);
  const int64_t columns = rhs.shape()[1];
  const int64_t depth = lhs.shape()[1];
  check_floats(lhs, lhs.shape(), "lhs");
  check_floats(rhs, {groups.count(), columns, depth}, "rhs");
  const Rotation rotation = rotation_for(rule, depth);
  ForwardPass pass{
      {},
      quantize_operand(context, rotated_inputs(context, rotation, groups.without_unused(lhs)),
                       OperandRule::of_forward(rule, Side::kLhs, act_range), memory.lhs_codes),
      quantize_operand(context, rotated_weight(context, rotation, rhs),
                       OperandRule::of_forward(rule, Side::kRhs), memory.rhs_codes)};
  const QTensor integers =
      has_integer_bytes(rule.act_format) ? as_levels(pass.rhs.values) : pass.rhs.values;
  const QTensor inputs = alike_to(context, pass.lhs.values, &integers.format());
  const QTensor weights = alike_to(context, integers, rule.act_format);
  const auto weights_of = [&](int64_t group) {
    return Factor::of(weights).with_rows(group * columns, columns);
  };
  pass.output = multiply_groups(context, groups, inputs, weights_of, columns, memory.output);
  return pass;
}

Tensor dot_backward(const Context& context, const BackwardPass& pass,
                    std::span<const int64_t> group_sizes) {
  const StandardFloatMode mode;
  const RecyclingScope recycling;
  const bool is_lhs = pass.side == Side::kLhs;
  const Shape& given = pass.output_gradient.shape();
  if (given.rank() != 2 || pass.shape.rank() != (is_lhs ? 2 : 3) ||
      (!is_lhs && pass.shape[0] != std::ssize(group_sizes))) {
    throw ValueError("a gradient of shape ", given, " and ", group_sizes.size(),
                     " groups do not belong to an operand of shape ", pass.shape);
  }
  check_floats(pass.output_gradient,
               is_lhs ? Shape{pass.shape[0], given[1]} : Shape{given[0], pass.shape[1]},
               "the gradient");
  const Groups groups(group_sizes, given[0]);
  Tensor result =
      is_lhs ? lhs_gradient(context, pass, groups) : rhs_gradient(context, pass, groups);
  clip_gradient(context, pass.mask, result);
  turn_back(context, rotation_for(pass.rule, pass.shape.back()), result);
  return result;
}

}  // namespace samebits
