// Operators that make a tensor from sizes or bounds.
#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/rules.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

void shape_shapes(Inference& node) {
  const auto [first, last] = shape_node_axes(node.node, node.rank(0));
  node.output().shape = Dims{last - first};
  node.output().elements = slice(node.shape(0), first, last);
}

void run_shape(const Call& call) {
  const Shape& shape = call.input(0).shape();
  const auto [first, last] = shape_node_axes(call.node, shape.rank());
  std::copy(shape.begin() + first, shape.begin() + last, call.output().data<int64_t>());
}

void size_shapes(Inference& node) {
  node.output().shape.emplace();
  node.output().elements = Dims{product(node.shape(0))};
}

void run_size(const Call& call) { *call.output().data<int64_t>() = call.input(0).count(); }

const Tensor& fill_value(const Node& node) {
  static const Tensor zero = Tensor::of(0.0F);
  const auto* value = node.attributes.find_as<Tensor>("value");
  if (value != nullptr && value->count() != 1) {
    throw ValueError("value has shape ", value->shape(), "; it must hold one element");
  }
  return value != nullptr ? *value : zero;
}

DType fill_dtype(const Inference& node) { return fill_value(node.node).dtype(); }

void fill_shapes(Inference& node) { node.output().shape = node.elements(0); }

void run_fill(const Call& call) {
  copy_strided(call.context.pool, fill_value(call.node).data(),
               Shape::filled(call.output().rank(), 0), call.output());
}

constexpr auto range_dtype = like_first<
    one_of<DType::kFloat32, DType::kFloat64, DType::kInt16, DType::kInt32, DType::kInt64>, as_first,
    as_first>;

template <typename T>
int64_t range_length(T start, T limit, T delta) {
  if (delta == 0) {
    throw ValueError("delta is 0");
  }
  if constexpr (std::is_floating_point_v<T>) {
    return std::max<int64_t>(
        convert<int64_t>(std::ceil((static_cast<double>(limit) - start) / delta)), 0);
  } else {
    const int64_t sign = delta > 0 ? 1 : -1;
    const int64_t distance = checked_add(checked_mul(limit, sign), checked_mul(start, -sign));
    return ceil_div(std::max<int64_t>(distance, 0), checked_mul(delta, sign));
  }
}

void range_shapes(Inference& node) {
  bool known = true;
  for (size_t index = 0; index < 3; ++index) {
    unify(product(node.shape(index)), 1);
    known = known && node.input(index).constant;
  }
  Dim length = Dim::unknown();
  if (known) {
    with_type(node.output().dtype, [&]<typename T>(T) {
      const auto value = [&](size_t index) { return *node.input(index).constant.data<T>(); };
      length = range_length(value(0), value(1), value(2));
    });
  } else if (node.input(0).elements == Dims{0} && node.input(2).elements == Dims{1} &&
             node.input(1).elements) {
    const Dim& limit = node.input(1).elements->front();
    length = limit.is_never_negative() ? limit : length;
  }
  node.output().shape = Dims{length};
}

void run_range(const Call& call) {
  with_type(call.output().dtype(), [&]<typename T>(T) {
    using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, T>;
    const auto start = static_cast<Wide>(+*call.input(0).data<T>());
    const auto delta = static_cast<Wide>(+*call.input(2).data<T>());
    for (int64_t i = 0; i < call.output().count(); ++i) {
      call.output().data<T>()[i] = static_cast<T>(start + static_cast<Wide>(i) * delta);
    }
  });
}

}  // namespace

std::pair<int, int> shape_node_axes(const Node& node, int rank) {
  const auto bound = [&](int64_t axis) {
    return static_cast<int>(std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank));
  };
  const int first = bound(node.attributes.integer("start", 0));
  return {first, std::max(first, bound(node.attributes.integer("end", rank)))};
}

void add_generator_operators(OperatorTable& table) {
  table.add("Shape", 1, 1, gives<DType::kInt64>, shape_shapes, run_shape,
            {.attributes = "start end"});
  table.add("Size", 1, 1, gives<DType::kInt64>, size_shapes, run_size);
  table.add("ConstantOfShape", 1, 1, fill_dtype, fill_shapes, run_fill, {.attributes = "value"});
  table.add("Range", 3, 3, range_dtype, range_shapes, run_range);
}

}  // namespace samebits
