// Operators that pick places by their values, or write to places by index.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "samebits/base/interrupt.h"
#include "samebits/nodes/gather.h"
#include "samebits/nodes/rules.h"

namespace samebits {

namespace {

enum class Scattering : uint8_t { kNone, kAdd, kMul, kMax, kMin };

Scattering reduction_of(const Node& node) {
  return choice_of<Scattering>(node, "reduction", {"none", "add", "mul", "max", "min"});
}

DType scatter_dtype(const Inference& node) {
  const DType dtype = like_first<computable, one_of<DType::kInt64, DType::kInt32>, as_first>(node);
  reduction_of(node.node);  // throws if there is no such reduction
  return dtype;
}

// The updates have the shape that gathering would give.
template <void (*Gathered)(Inference&)>
void scatter_shapes(Inference& node) {
  Gathered(node);
  if (const std::optional<Dims>& wanted = node.output().shape) {
    if (wanted->size() != node.shape(2).size()) {
      throw ValueError("the updates have shape ", node.shape(2), ", and must have ", *wanted);
    }
    for (size_t axis = 0; axis < wanted->size(); ++axis) {
      unify((*wanted)[axis], node.shape(2)[axis]);
    }
  }
  shape_of_first(node);
}

template <typename T>
T reduced(Scattering reduction, T old, T update) {
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;  // in which integers wrap
  switch (reduction) {
    case Scattering::kAdd:
      return static_cast<T>(static_cast<Wide>(old) + static_cast<Wide>(update));
    case Scattering::kMul:
      return static_cast<T>(static_cast<Wide>(old) * static_cast<Wide>(update));
    case Scattering::kMax:
      return old > update || std::isnan(old) ? old : update;
    case Scattering::kMin:
      return old < update || std::isnan(old) ? old : update;
    default:
      return update;
  }
}

// Applies the updates on one thread and in order, so that repeated indices give one result.
void scatter(const Call& call, int64_t pieces, FunctionRef<int64_t(int64_t)> place_of) {
  const Tensor& updates = call.input(2);
  Scattering reduction = reduction_of(call.node);
  if (updates.dtype() == DType::kBool && reduction == Scattering::kAdd) {
    reduction = Scattering::kMax;
  }
  std::copy_n(call.input(0).data(), call.output().bytes(), call.output().data());
  with_type(updates.dtype(), [&]<typename T>(T) {
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const int64_t size = updates.count() / pieces;
      T* to = call.output().data<T>() + place_of(piece) * size;
      for (int64_t i = 0; i < size; ++i) {
        to[i] = reduced(reduction, to[i], updates.data<T>()[piece * size + i]);
      }
    }
  });
}

void run_scatter_elements(const Call& call) {
  const Shape& shape = call.output().shape();
  const int axis = axis_of(call.node, shape.rank(), 0);
  scatter(call, call.input(1).count(),
          [&](int64_t i) { return element_at(shape, call.input(1), axis, i); });
}

void run_scatter_nd(const Call& call) {
  const Tensor& indices = call.input(1);
  scatter(call, indices.count() / indices.shape().back(),
          [&](int64_t i) { return slice_at(call.output().shape(), indices, 0, i); });
}

std::vector<int64_t> nonzero_places(const Tensor& x) {
  std::vector<int64_t> places;
  with_type(x.dtype(), [&]<typename T>(T) {
    for (int64_t i = 0; i < x.count(); ++i) {
      if (x.data<T>()[i] != 0) {
        places.push_back(i);
      }
    }
  });
  return places;
}

void nonzero_shapes(Inference& node) {
  const Tensor& known = node.input(0).constant;
  node.output().shape =
      Dims{node.rank(0), known ? Dim(std::ssize(nonzero_places(known))) : Dim::unknown()};
}

void run_nonzero(const Call& call) {
  const Shape& shape = call.input(0).shape();
  const Shape strides = shape.strides();
  const std::vector<int64_t> places = nonzero_places(call.input(0));
  auto* to = call.output().data<int64_t>();
  for (int axis = 0; axis < shape.rank(); ++axis) {
    for (const int64_t place : places) {
      *to++ = place / strides[axis] % shape[axis];
    }
  }
}

void top_k_shapes(Inference& node) {
  const int axis = axis_of(node.node, node.rank(0), -1);
  const Dims count = node.elements(1).value_or(unknown_dims(1));
  const Dim& size = node.shape(0)[axis];
  if (count.size() != 1 ||
      (count[0].is_constant() && size.is_constant() && count[0].value() > size.value())) {
    throw ValueError("K is ", count, "; it must be one number, of at most ", size);
  }
  for (ValueInfo& output : node.outputs) {
    output.shape.emplace(node.shape(0))[axis] = count[0];
  }
}

// Of equal values the earlier comes first. NaN counts as the largest, as in ArgMax.
template <typename T>
void top_k(const Call& call) {
  const Shape& shape = call.input(0).shape();
  const int axis = axis_of(call.node, shape.rank(), -1);
  const bool largest = call.node.attributes.integer("largest", 1) != 0;
  const Lines lines(shape, axis);
  const Lines kept(call.output().shape(), axis);
  const auto is_less = [](T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
  const int64_t count = call.output().count() / kept.length;
  call.context.pool.for_ranges(count, lines.length, [&](int64_t begin, int64_t end) {
    std::vector<int64_t> order(lines.length);
    uint16_t compared = 0;  // one long line can take seconds, so each overflow polls
    for (int64_t line = begin; line < end; ++line) {
      const T* from = call.input(0).data<T>() + lines.start_of(line);
      const auto comes_first = [&compared, from, is_less, largest, step = lines.step](int64_t a,
                                                                                      int64_t b) {
        if (++compared == 0) {
          poll_interrupt();
        }
        const bool rises = is_less(from[a * step], from[b * step]);
        return rises || is_less(from[b * step], from[a * step]) ? rises != largest : a < b;
      };
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + kept.length, order.end(), comes_first);
      for (int64_t rank = 0; rank < kept.length; ++rank) {
        const int64_t to = kept.start_of(line) + rank * kept.step;
        call.output().data<T>()[to] = from[order[rank] * lines.step];
        if (call.outputs.size() > 1) {
          call.outputs[1]->data<int64_t>()[to] = order[rank];
        }
      }
    }
  });
}

void run_top_k(const Call& call) {
  with_type(call.output().dtype(), [&]<typename T>(T) { top_k<T>(call); });
}

}  // namespace

void add_selection_operators(OperatorTable& table) {
  table.add("ScatterElements", 3, 3, scatter_dtype, scatter_shapes<gather_elements_shapes>,
            run_scatter_elements, {.attributes = "axis reduction"});
  table.add("ScatterND", 3, 3, scatter_dtype, scatter_shapes<gather_nd_shapes>, run_scatter_nd,
            {.attributes = "reduction"});
  table.add("NonZero", 1, 1, gives<DType::kInt64, computable>, nonzero_shapes, run_nonzero);
  table.add("TopK", 2, 2, like_first<computable, one_of<DType::kInt64>>, top_k_shapes, run_top_k,
            {.attributes = "axis largest", .max_outputs = 2, .further_dtypes = {DType::kInt64}});
}

}  // namespace samebits
