// Operators that combine elements along axes.
#include <cmath>

#include "samebits/base/memory.h"
#include "samebits/nodes/rules.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

enum class Reduction : uint8_t { kSum, kMean, kMax, kMin, kProduct };

std::array<bool, kMaxRank> reduced_axes(const Node& node, std::span<const int64_t> axes, int rank) {
  std::array<bool, kMaxRank> marked = mark_axes(axes, rank);
  if (axes.empty() && node.attributes.integer("noop_with_empty_axes", 0) == 0) {
    marked.fill(true);
  }
  return marked;
}

constexpr auto reduce_dtype = like_first<one_of<DType::kFloat32, DType::kFloat64, DType::kInt32,
                                                DType::kInt64, DType::kUInt32, DType::kUInt64>,
                                         one_of<DType::kInt64>>;
constexpr auto ordered_dtype = like_first<computable, one_of<DType::kInt64>>;
constexpr auto position_dtype = gives<DType::kInt64, computable>;
constexpr auto cumsum_dtype =
    like_first<one_of<DType::kFloat32, DType::kFloat64, DType::kInt32, DType::kInt64>,
               one_of<DType::kInt32, DType::kInt64>>;

void set_reduced_shape(Inference& node, const std::array<bool, kMaxRank>& reduced) {
  Dims& shape = node.output().shape.emplace();
  for (int axis = 0; axis < node.rank(0); ++axis) {
    if (!reduced[axis] || node.node.attributes.integer("keepdims", 1) != 0) {
      shape.push_back(reduced[axis] ? Dim(1) : node.shape(0)[axis]);
    }
  }
}

void reduce_shapes(Inference& node) {
  if (const std::optional<Ints> axes = node.has(1) ? node.integers(1) : Ints{}) {
    set_reduced_shape(node, reduced_axes(node.node, *axes, node.rank(0)));
  }
}

// Integers are combined as uint64, where wrapping is defined.
template <typename T>
using Accumulator = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <typename T>
T extreme_of(const T* row, int64_t count, bool largest) {
  using Limits = std::numeric_limits<T>;
  const T top = Limits::has_infinity ? Limits::infinity() : Limits::max();
  const T bottom = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  T best = largest ? bottom : top;
  for (const T x : std::span(row, count)) {
    best = (largest ? x > best : x < best) || std::isnan(x) ? x : best;
  }
  return best;
}

template <typename T>
T reduce_row(const Kernels& kernels, Reduction reduction, const T* row, int64_t count) {
  if (reduction == Reduction::kMax || reduction == Reduction::kMin) {
    return extreme_of(row, count, reduction == Reduction::kMax);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (reduction != Reduction::kProduct) {
      return kernels.sum(row, count) /
             (reduction == Reduction::kMean ? static_cast<float>(count) : 1);
    }
  }
  Accumulator<T> total = reduction == Reduction::kProduct ? 1 : 0;
  for (const T x : std::span(row, count)) {
    total = reduction == Reduction::kProduct ? total * x : total + x;
  }
  const int64_t divisor = std::is_integral_v<T> ? std::max<int64_t>(count, 1) : count;
  return static_cast<T>(total) / (reduction == Reduction::kMean ? static_cast<T>(divisor) : 1);
}

// The input with its reduced axes last, so that each output has one contiguous row.
Tensor reduced_axes_last(const Call& call) {
  const Tensor& input = call.input(0);
  const Tensor& axes = call.input(1);
  const auto reduced = reduced_axes(
      call.node, std::span(axes.data<int64_t>(), axes ? axes.count() : 0), input.rank());
  Shape order;
  for (const bool last : {false, true}) {
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (reduced[axis] == last) {
        order.push_back(axis);
      }
    }
  }
  if (std::ranges::is_sorted(order)) {
    return input;
  }
  Tensor moved(input.dtype(), permuted(input.shape(), order), thread_scratch(input.bytes()));
  transpose(call.context.pool, input, order, moved);
  return moved;
}

template <Reduction Kind>
void run_reduce(const Call& call) {
  const Tensor rows = reduced_axes_last(call);
  if (rows.dtype() == DType::kBool && rows.count() == 0) {
    std::fill_n(call.output().data<uint8_t>(), call.output().count(), Kind == Reduction::kMin);
    return;
  }
  const int64_t length = rows.count() / call.output().count();
  with_type(rows.dtype(), [&]<typename T>(T) {
    for_each_index(call.context.pool, call.output().count(), length, [&](int64_t row) {
      call.output().data<T>()[row] =
          reduce_row(call.context.kernels, Kind, rows.data<T>() + row * length, length);
    });
  });
}

void position_shapes(Inference& node) {
  set_reduced_shape(node, mark_axes(Ints{node.node.attributes.integer("axis", 0)}, node.rank(0)));
}

// NaN beats every number, as in NumPy.
template <typename Beats, typename T>
int64_t position_of_best(const T* line, int64_t length, int64_t step, bool prefers_last) {
  const auto beats = [](T a, T b) { return Beats()(a, b) || (std::isnan(a) && !std::isnan(b)); };
  int64_t best = 0;
  for (int64_t i = 1; i < length; ++i) {
    const T x = line[i * step];
    if (prefers_last ? !beats(line[best * step], x) : beats(x, line[best * step])) {
      best = i;
    }
  }
  return best;
}

template <typename Beats>
void run_position(const Call& call) {
  const Tensor& input = call.input(0);
  const int axis = axis_of(call.node, input.rank(), 0);
  const bool prefers_last = call.node.attributes.integer("select_last_index", 0) != 0;
  const Lines lines(input.shape(), axis);
  if (lines.length == 0) {
    throw ValueError("axis ", axis, " of ", input.shape(),
                     " is empty, so no position can be chosen");
  }
  with_type(input.dtype(), [&]<typename T>(T) {
    for_each_index(call.context.pool, call.output().count(), lines.length, [&](int64_t line) {
      call.output().data<int64_t>()[line] = position_of_best<Beats>(
          input.data<T>() + lines.start_of(line), lines.length, lines.step, prefers_last);
    });
  });
}

void cumsum_shapes(Inference& node) {
  unify(product(node.shape(1)), 1);
  shape_of_first(node);
}

void run_cumsum(const Call& call) {
  const Tensor& input = call.input(0);
  const int axis = normalize_axis(call.input(1).integer_at(0), input.rank());
  const Lines lines(input.shape(), axis);
  const bool exclusive = call.node.attributes.integer("exclusive", 0) != 0;
  const bool reverse = call.node.attributes.integer("reverse", 0) != 0;
  with_type(input.dtype(), [&]<typename T>(T) {
    for (int64_t line = 0; line * lines.length < input.count(); ++line) {
      Accumulator<T> total = 0;
      for (int64_t i = 0; i < lines.length; ++i) {
        const int64_t at = lines.start_of(line) + (reverse ? lines.length - 1 - i : i) * lines.step;
        const Accumulator<T> before = std::exchange(total, total + input.data<T>()[at]);
        call.output().data<T>()[at] = static_cast<T>(exclusive ? before : total);
      }
    }
  });
}

}  // namespace

void add_reduction_operators(OperatorTable& table) {
  const OperatorProperties reduce{.attributes = "keepdims noop_with_empty_axes"};
  const OperatorProperties arg{.attributes = "axis keepdims select_last_index"};
  table.add("ReduceSum", 1, 2, reduce_dtype, reduce_shapes, run_reduce<Reduction::kSum>, reduce);
  table.add("ReduceMean", 1, 2, reduce_dtype, reduce_shapes, run_reduce<Reduction::kMean>, reduce);
  table.add("ReduceMax", 1, 2, ordered_dtype, reduce_shapes, run_reduce<Reduction::kMax>, reduce);
  table.add("ReduceMin", 1, 2, ordered_dtype, reduce_shapes, run_reduce<Reduction::kMin>, reduce);
  table.add("ReduceProd", 1, 2, reduce_dtype, reduce_shapes, run_reduce<Reduction::kProduct>,
            reduce);
  table.add("ArgMax", 1, 1, position_dtype, position_shapes, run_position<std::greater<>>, arg);
  table.add("ArgMin", 1, 1, position_dtype, position_shapes, run_position<std::less<>>, arg);
  table.add("CumSum", 2, 2, cumsum_dtype, cumsum_shapes, run_cumsum,
            {.attributes = "exclusive reverse"});
}

}  // namespace samebits
