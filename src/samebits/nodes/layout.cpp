// Operators that copy elements to other places by a fixed pattern.
#include <cstring>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/rules.h"

namespace samebits {

namespace {

void transpose_shapes(Inference& node) {
  Dims& shape = node.output().shape.emplace();
  for (const int64_t axis : transpose_order(node.node, node.rank(0))) {
    shape.push_back(node.shape(0)[axis]);
  }
}

void run_transpose(const Call& call) {
  transpose(call.context.pool, call.input(0), transpose_order(call.node, call.input(0).rank()),
            call.output());
}

void expand_shapes(Inference& node) {
  if (const std::optional<Dims> target = node.elements(1)) {
    node.output().shape = broadcast(node.shape(0), *target);
  }
}

void run_expand(const Call& call) {
  copy_strided(call.context.pool, call.input(0).data(),
               broadcast_strides(call.input(0).shape(), call.output().rank()), call.output());
}

DType concat_dtype(const Inference& node) {
  for (size_t index = 1; index < node.input_count(); ++index) {
    node.expect(index, {node.input(0).dtype});
  }
  return node.input(0).dtype;
}

void concat_shapes(Inference& node) {
  const int joined = normalize_axis(node.node.attributes.integer("axis"), node.rank(0));
  Dims shape = node.shape(0);
  for (size_t index = 1; index < node.input_count(); ++index) {
    const Dims& part = node.shape(index);
    if (part.size() != shape.size()) {
      throw ValueError("the shapes ", node.shape(0), " and ", part, " differ in rank");
    }
    for (int axis = 0; axis < node.rank(0); ++axis) {
      shape[axis] = axis == joined ? shape[axis] + part[axis] : unify(shape[axis], part[axis]);
    }
  }
  if (node.output().dtype == DType::kInt64 && shape.size() == 1 && shape[0].is_constant() &&
      shape[0].value() <= kMostTrackedElements) {
    Dims& elements = node.output().elements.emplace();
    for (size_t index = 0; index < node.input_count(); ++index) {
      const Dims part = node.elements(index).value();
      elements.insert(elements.end(), part.begin(), part.end());
    }
  }
  node.output().shape = std::move(shape);
}

// Calls copy(offset in the whole, address in the part, bytes) for each piece of each part.
template <typename Parts, typename Copy>
void for_each_piece(const Tensor& whole, const Parts& parts, int64_t asked_axis, Copy copy) {
  const int axis = normalize_axis(asked_axis, whole.rank());
  const int64_t outer = whole.shape().count(0, axis);
  int64_t start = 0;
  for (auto* part : parts) {
    if (part->count() == 0) {
      continue;
    }
    const int64_t bytes = part->bytes() / outer;
    const int64_t whole_bytes = whole.bytes() / outer;
    for (int64_t i = 0; i < outer; ++i) {
      copy(i * whole_bytes + start, part->data() + i * bytes, bytes);
    }
    start += bytes;
  }
}

void run_concat(const Call& call) {
  std::byte* whole = call.output().data();
  for_each_piece(call.output(), call.inputs, call.node.attributes.integer("axis"),
                 [&](int64_t at, const std::byte* piece, int64_t bytes) {
                   std::memcpy(whole + at, piece, bytes);
                 });
}

Dims split_sizes(const Inference& node, const Dim& size) {
  const int64_t parts = std::ssize(node.outputs);
  if (node.has(1)) {
    Dims sizes = node.elements(1).value_or(unknown_dims(parts));
    Dim total = 0;
    for (const Dim& part : sizes) {
      total = total + part;
    }
    if (std::ssize(sizes) != parts ||
        (total.is_constant() && size.is_constant() && total != size)) {
      throw ValueError("the sizes ", sizes, " do not split an axis of ", size, " into ", parts,
                       " parts");
    }
    return sizes;
  }
  Dims sizes(parts,
             size.is_constant() ? ceil_div(size.value(), parts) : exact_quotient(size, parts));
  if (size.is_constant()) {
    sizes.back() = size.value() - (parts - 1) * sizes.front().value();
  }
  return sizes;
}

void split_shapes(Inference& node) {
  const int axis = axis_of(node.node, node.rank(0), 0);
  const Dims sizes = split_sizes(node, node.shape(0)[axis]);
  for (size_t part = 0; part < sizes.size(); ++part) {
    node.outputs[part].shape.emplace(node.shape(0))[axis] = sizes[part];
  }
}

void run_split(const Call& call) {
  const std::byte* whole = call.input(0).data();
  for_each_piece(
      call.input(0), call.outputs, call.node.attributes.integer("axis", 0),
      [&](int64_t at, std::byte* piece, int64_t bytes) { std::memcpy(piece, whole + at, bytes); });
}

struct Span {
  int64_t first;
  int64_t count;
};

Span clamp_slice(int64_t size, int64_t start, int64_t end, int64_t step) {
  if (size == 0) {
    return {0, 0};
  }
  const auto wrapped = [&](int64_t index) { return index < 0 ? index + size : index; };
  const int64_t first = std::clamp<int64_t>(wrapped(start), 0, step > 0 ? size : size - 1);
  const int64_t last = std::clamp<int64_t>(wrapped(end), step > 0 ? 0 : -1, size);
  const int64_t distance = step > 0 ? last - first : first - last;
  return distance <= 0 ? Span{0, 0}
                       : Span{first, ceil_div(distance, step > 0 ? step : -std::max(step, -size))};
}

Dim slice_size(const Dim& size, const Dim& start, const Dim& end, int64_t step) {
  if (size.is_constant() && start.is_constant() && end.is_constant()) {
    return clamp_slice(size.value(), start.value(), end.value(), step).count;
  }
  if (start != 0 || step != 1 || !end.is_never_negative()) {
    return Dim::unknown();
  }
  if (end == size || end == INT64_MAX) {
    return size;
  }
  if (end.is_constant() || size.is_constant()) {
    return end.is_constant() ? capped(size, end.value()) : capped(end, size.value());
  }
  return Dim::unknown();
}

void slice_shapes(Inference& node) {
  const std::optional<Dims> starts = node.elements(1);
  const std::optional<Dims> ends = node.elements(2);
  const size_t count = starts ? starts->size() : 0;
  Ints leading(count);
  std::iota(leading.begin(), leading.end(), 0);
  const std::optional<Ints> axes = node.has(3) ? node.integers(3) : leading;
  const std::optional<Ints> steps = node.has(4) ? node.integers(4) : Ints(count, 1);
  if (!starts || !ends || !axes || !steps) {
    node.output().shape = unknown_dims(node.rank(0));
    return;
  }
  if (ends->size() != count || axes->size() != count || steps->size() != count ||
      std::ranges::count(*steps, 0) > 0) {
    throw ValueError("starts, ends, axes and steps must be equally long, and no step may be 0");
  }
  mark_axes(*axes, node.rank(0));
  Dims& shape = node.output().shape.emplace(node.shape(0));
  for (size_t i = 0; i < count; ++i) {
    Dim& size = shape[normalize_axis((*axes)[i], node.rank(0))];
    size = slice_size(size, (*starts)[i], (*ends)[i], (*steps)[i]);
  }
  const std::optional<Dims>& elements = node.input(0).elements;
  if (elements && count == 1 && starts->front().is_constant() && ends->front().is_constant()) {
    const Span span = clamp_slice(std::ssize(*elements), starts->front().value(),
                                  ends->front().value(), steps->front());
    Dims& kept = node.output().elements.emplace();
    for (int64_t i = 0; i < span.count; ++i) {
      kept.push_back((*elements)[span.first + i * steps->front()]);
    }
  }
}

void run_slice(const Call& call) {
  const Tensor& input = call.input(0);
  Shape strides = input.shape().strides();
  int64_t offset = 0;
  for (int64_t i = 0; i < call.input(1).count(); ++i) {
    const int axis = normalize_axis(call.input(3) ? call.input(3).integer_at(i) : i, input.rank());
    const int64_t step = call.input(4) ? call.input(4).integer_at(i) : 1;
    const Span span = clamp_slice(input.shape()[axis], call.input(1).integer_at(i),
                                  call.input(2).integer_at(i), step);
    offset += span.first * strides[axis];
    strides[axis] *= span.count > 1 ? step : 0;
  }
  copy_strided(call.context.pool, input.data() + offset * size_of(input.dtype()), strides,
               call.output());
}

void trilu_shapes(Inference& node) {
  if (node.rank(0) < 2 || (node.has(1) && node.elements(1).value_or(Dims(1)).size() != 1)) {
    throw ValueError("it takes a tensor of two or more axes and one offset; the tensor has shape ",
                     node.shape(0));
  }
  shape_of_first(node);
}

void run_trilu(const Call& call) {
  const Tensor& input = call.input(0);
  const int64_t rows = input.shape()[input.rank() - 2];
  const int64_t columns = input.shape().back();
  const int64_t diagonal =
      std::clamp(call.input(1) ? call.input(1).integer_at(0) : 0, -rows, columns);
  const bool upper = call.node.attributes.integer("upper", 1) != 0;
  const int64_t size = size_of(input.dtype());
  std::copy_n(input.data(), input.bytes(), call.output().data());
  for (int64_t row = 0; row * columns < input.count(); ++row) {
    const int64_t edge = std::clamp<int64_t>(row % rows + diagonal + (upper ? 0 : 1), 0, columns);
    std::memset(call.output().data() + (row * columns + (upper ? 0 : edge)) * size, 0,
                (upper ? edge : columns - edge) * size);
  }
}

}  // namespace

Shape transpose_order(const Node& node, int rank) {
  const Ints* given = node.attributes.find_as<Ints>("perm");
  if (given != nullptr && std::ssize(*given) != rank) {
    throw ValueError("perm is [", join(*given), "], but the input has ", rank, " axes");
  }
  Shape order;
  for (int axis = 0; axis < rank; ++axis) {
    order.push_back(given == nullptr ? rank - 1 - axis : normalize_axis((*given)[axis], rank));
  }
  mark_axes({order.begin(), order.end()}, rank);
  return order;
}

void add_layout_operators(OperatorTable& table) {
  table.add("Transpose", 1, 1, dtype_of_first, transpose_shapes, run_transpose,
            {.attributes = "perm", .moves_elements = always});
  table.add("Expand", 2, 2, dtype_of_first, expand_shapes, run_expand);
  table.add("Concat", 1, kAnyNumber, concat_dtype, concat_shapes, run_concat,
            {.attributes = "axis", .combines_codes = true});
  table.add("Split", 1, 2, dtype_of_first, split_shapes, run_split,
            {.attributes = "axis num_outputs", .max_outputs = kAnyNumber});
  table.add("Slice", 3, 5, dtype_of_first, slice_shapes, run_slice,
            {.moves_elements = always, .selects = true});
  table.add("Trilu", 1, 2, dtype_of_first, trilu_shapes, run_trilu, {.attributes = "upper"});
}

}  // namespace samebits
