// Softmax, and the operators that normalise rows, channels or groups of channels.
#include <cmath>

#include "samebits/base/memory.h"
#include "samebits/base/scalar_math.h"
#include "samebits/nodes/rules.h"

namespace samebits {

namespace {

constexpr float kDefaultEpsilon = 1e-5F;

float* scratch_rows(int64_t length) {
  return reinterpret_cast<float*>(thread_scratch(bytes_of(DType::kFloat32, {2, length})));
}

void line_shapes(Inference& node) {
  axis_of(node.node, node.rank(0), -1);  // throws if it is out of range
  shape_of_first(node);
}

// Fills `to` from `from`, which is not empty and does not overlap it.
using LineFunction = void (*)(const Call& call, const float* from, int64_t length, float* to);

// Applies the function to each line along the node's axis.
template <LineFunction Function>
void run_lines(const Call& call) {
  const Tensor& input = call.input(0);
  const Lines lines(input.shape(), axis_of(call.node, input.rank(), -1));
  const int64_t length = lines.length;
  for_each_index(call.context.pool, input.count() / length, length, [&](int64_t line) {
    const float* from = input.data<float>() + lines.start_of(line);
    float* to = call.output().data<float>() + lines.start_of(line);
    if (lines.step == 1) {
      Function(call, from, length, to);
      return;
    }
    auto* row = scratch_rows(length);
    for (int64_t i = 0; i < length; ++i) {
      row[i] = from[i * lines.step];
    }
    Function(call, row, length, row + length);
    for (int64_t i = 0; i < length; ++i) {
      to[i * lines.step] = row[length + i];
    }
  });
}

void softmax_line(const Call& call, const float* from, int64_t length, float* to) {
  call.context.kernels.softmax(from, length, to);
}

// The largest element's 1 stays out of the sum, so a probability near 1 keeps its logarithm.
void log_softmax_line(const Call& call, const float* from, int64_t length, float* to) {
  const Kernels& kernels = call.context.kernels;
  const float* largest = std::max_element(from, from + length);
  kernels.binary(Binary::kSub, from, 1, largest, 0, length, to);
  kernels.unary(Unary::kExp, to, length, to);
  to[largest - from] -= 1;
  const auto log_sum = static_cast<float>(portable_log1p(kernels.sum(to, length)));
  kernels.binary(Binary::kSub, from, 1, largest, 0, length, to);
  kernels.binary(Binary::kSub, to, 1, &log_sum, 0, length, to);
}

DType lp_norm_dtype(const Inference& node) {
  if (const int64_t order = node.node.attributes.integer("p", 2); order != 1 && order != 2) {
    throw ValueError("p is ", order, "; it must be 1 or 2");
  }
  return float32_only(node);
}

// In float64, where no square overflows or vanishes.
void lp_norm_line(const Call& call, const float* from, int64_t length, float* to) {
  const bool is_euclidean = call.node.attributes.integer("p", 2) == 2;
  double sum = 0;
  for (const double x : std::span(from, length)) {
    sum += is_euclidean ? x * x : std::abs(x);
  }
  const double norm = is_euclidean ? std::sqrt(sum) : sum;
  const double inverse = norm == 0 ? 0 : 1 / norm;
  std::transform(from, from + length, to, [=](float x) { return static_cast<float>(x * inverse); });
}

// The gain and the bias have one element for each normalised one, which the lift makes sure of.
void layer_norm_shapes(Inference& node) {
  const Dim size =
      product(slice(node.shape(0), axis_of(node.node, node.rank(0), -1), node.rank(0)));
  for (size_t index = 1; index < 3 && node.has(index); ++index) {
    unify(size, product(node.shape(index)));
  }
  shape_of_first(node);
}

void rms_norm_shapes(Inference& node) {
  layer_norm_shapes(node);
  if (node.has(1) && node.rank(1) > 0) {
    unify(node.shape(0).back(), node.shape(1).back());
  }
}

void run_layer_norm(const Call& call) {
  const int64_t size = call.input(1).count();
  const float epsilon = call.node.attributes.real("epsilon", kDefaultEpsilon);
  call.context.pool.for_ranges(call.output().count() / size, size, [&](int64_t begin, int64_t end) {
    call.context.kernels.layer_norm(call.input(0).data<float>() + begin * size, end - begin, size,
                                    call.input(1).data<float>(), call.input(2).data<float>(),
                                    epsilon, call.output().data<float>() + begin * size);
  });
}

// An instance norm has a group for each channel.
int64_t groups_of(const Node& node, int64_t channels) {
  return node.op == "GroupNormalization" ? node.attributes.integer("num_groups") : channels;
}

void group_norm_shapes(Inference& node) {
  if (node.rank(0) < 2 || node.rank(1) != 1 || node.rank(2) != 1) {
    throw ValueError("an input of shape ", node.shape(0), " cannot have a gain of shape ",
                     node.shape(1), " and a bias of shape ", node.shape(2),
                     "; each must have one value for each channel");
  }
  const Dim channels = unify(unify(node.shape(0)[1], node.shape(1)[0]), node.shape(2)[0]);
  if (channels.is_constant() && channels != 0) {
    const int64_t groups = groups_of(node.node, channels.value());
    if (groups < 1 || channels.value() % groups != 0) {
      throw ValueError("num_groups is ", groups, "; it must divide the ", channels, " channels");
    }
  }
  shape_of_first(node);
}

// A layer norm of each group, with each channel's gain and bias spread over its positions.
void run_group_norm(const Call& call) {
  const Shape& shape = call.output().shape();
  const int64_t groups = groups_of(call.node, shape[1]);
  const int64_t channels = shape[1] / groups;
  const int64_t area = shape.count(2, shape.rank());
  const int64_t size = channels * area;
  const float epsilon = call.node.attributes.real("epsilon", kDefaultEpsilon);
  call.context.pool.for_ranges(shape[0] * groups, size, [&](int64_t begin, int64_t end) {
    float* gain = scratch_rows(size);
    float* bias = gain + size;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t i = 0; i < channels; ++i) {
        const int64_t channel = row % groups * channels + i;
        std::fill_n(gain + i * area, area, call.input(1).data<float>()[channel]);
        std::fill_n(bias + i * area, area, call.input(2).data<float>()[channel]);
      }
      call.context.kernels.layer_norm(call.input(0).data<float>() + row * size, 1, size, gain, bias,
                                      epsilon, call.output().data<float>() + row * size);
    }
  });
}

// Over the last axis, with an optional gain.
void run_rms_norm(const Call& call) {
  const int64_t size = call.output().shape().back();
  const float epsilon = call.node.attributes.real("epsilon", kDefaultEpsilon);
  for_each_index(call.context.pool, call.output().count() / size, size, [&](int64_t row) {
    call.context.kernels.rms_norm(call.input(0).data<float>() + row * size, size,
                                  call.input(1).data<float>(), epsilon,
                                  call.output().data<float>() + row * size);
  });
}

}  // namespace

void add_normalization_operators(OperatorTable& table) {
  table.add("RmsNorm", 1, 2, float32_only, rms_norm_shapes, run_rms_norm,
            {.attributes = "epsilon", .fused = true, .per_token = PerToken::kNorm});
  table.add("Softmax", 1, 1, float32_only, line_shapes, run_lines<softmax_line>,
            {.attributes = "axis"});
  table.add("LogSoftmax", 1, 1, float32_only, line_shapes, run_lines<log_softmax_line>,
            {.attributes = "axis"});
  table.add("LpNormalization", 1, 1, lp_norm_dtype, line_shapes, run_lines<lp_norm_line>,
            {.attributes = "axis p"});
  table.add("InstanceNormalization", 3, 3, float32_only, group_norm_shapes, run_group_norm,
            {.attributes = "epsilon"});
  table.add("GroupNormalization", 3, 3, float32_only, group_norm_shapes, run_group_norm,
            {.attributes = "epsilon num_groups"});
  table.add("LayerNormalization", 2, 3, float32_only, layer_norm_shapes, run_layer_norm,
            {.attributes = "axis epsilon", .per_token = PerToken::kNorm});
}

}  // namespace samebits
