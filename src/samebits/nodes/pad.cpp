// Operators that extend a tensor along its axes: Pad and Tile.
#include "samebits/nodes/builder.h"
#include "samebits/nodes/rules.h"
#include "samebits/ops/media/remap.h"

namespace samebits {

namespace {

enum PadInput : uint8_t { kPadded, kPads, kValue, kAxes };
enum class PadMode : uint8_t { kConstant, kEdge, kReflect, kWrap };

PadMode mode_of(const Node& node) {
  return choice_of<PadMode>(node, "mode", {"constant", "edge", "reflect", "wrap"});
}

DType pad_dtype(const Inference& node) {
  mode_of(node.node);  // throws if there is no such mode
  return like_first<as_first, one_of<DType::kInt64>, as_first,
                    one_of<DType::kInt32, DType::kInt64>>(node);
}

void pad_shapes(Inference& node) {
  const int rank = node.rank(kPadded);
  if (node.has(kValue) && concrete(node.shape(kValue)) && product(node.shape(kValue)) != 1) {
    throw ValueError("the value has shape ", node.shape(kValue), "; it must hold one element");
  }
  const std::optional<Ints> axes = node.has(kAxes) ? node.integers(kAxes) : identity_map(rank);
  const std::optional<Dims> pads = node.elements(kPads);
  if (!axes || !pads) {
    node.output().shape = unknown_dims(rank);
    return;
  }
  if (pads->size() != 2 * axes->size()) {
    throw ValueError("pads is ", *pads, "; it must have two entries for each of ", axes->size(),
                     " axes");
  }
  mark_axes(*axes, rank);
  Dims& shape = node.output().shape.emplace(node.shape(kPadded));
  for (size_t i = 0; i < axes->size(); ++i) {
    Dim& size = shape[normalize_axis((*axes)[i], rank)];
    size = size + ((*pads)[i] + (*pads)[axes->size() + i]);
  }
}

// The position in [0, size) that stands for one that may lie outside.
int64_t fold_inside(PadMode mode, int64_t position, int64_t size) {
  if (mode == PadMode::kEdge || size == 1) {
    return std::clamp<int64_t>(position, 0, size - 1);
  }
  const int64_t period = mode == PadMode::kWrap ? size : 2 * (size - 1);
  const int64_t phase = (position % period + period) % period;
  return phase < size ? phase : period - phase;
}

// A negative amount crops, and does so first.
AxisMap padded_axis(PadMode mode, int64_t size, int64_t before, int64_t after, int64_t length) {
  const int64_t first = -std::clamp<int64_t>(before, -size, 0);
  const int64_t kept = size - first + std::clamp<int64_t>(after, -size, 0);
  AxisMap map(length, kOutside);
  if (kept <= 0 && mode != PadMode::kConstant) {
    throw ValueError("the pads ", before, " and ", after, " leave nothing of an axis of ", size,
                     " to repeat; only the mode 'constant' allows that");
  }
  for (int64_t i = 0; kept > 0 && i < length; ++i) {
    const int64_t position = i - std::max<int64_t>(before, 0);
    if (mode != PadMode::kConstant) {
      map[i] = first + fold_inside(mode, position, kept);
    } else if (position >= 0 && position < kept) {
      map[i] = first + position;
    }
  }
  return map;
}

void run_pad(const Call& call) {
  const Shape& shape = call.input(kPadded).shape();
  const Tensor& pads = call.input(kPads);
  const int64_t count = pads.count() / 2;
  std::vector<AxisMap> maps;
  // The input's axes may be longer than any memory, if it is empty.
  std::transform(call.output().shape().begin(), call.output().shape().end(),
                 std::back_inserter(maps), identity_map);
  for (int64_t i = 0; i < count; ++i) {
    const int axis =
        normalize_axis(call.input(kAxes) ? call.input(kAxes).integer_at(i) : i, shape.rank());
    maps[axis] = padded_axis(mode_of(call.node), shape[axis], pads.integer_at(i),
                             pads.integer_at(count + i), call.output().shape()[axis]);
  }
  remap(call.context.pool, call.input(kPadded), maps, call.input(kValue), call.output());
}

bool pads_with_zero(const GraphBuilder& graph, const Node& node) {
  return node.input(kValue) == kNoValue || graph.scalar_of(node.input(kValue)) == 0.0F;
}

void tile_shapes(Inference& node) {
  const Dims repeats = node.elements(1).value_or(unknown_dims(node.rank(0)));
  const auto is_negative = [](const Dim& dim) { return dim.is_constant() && dim.value() < 0; };
  if (repeats.size() != node.shape(0).size() || std::ranges::any_of(repeats, is_negative)) {
    throw ValueError("repeats is ", repeats, "; it must have a count for each axis of ",
                     node.shape(0));
  }
  Dims& shape = node.output().shape.emplace(node.shape(0));
  std::transform(shape.begin(), shape.end(), repeats.begin(), shape.begin(), std::multiplies<>());
}

void run_tile(const Call& call) {
  std::vector<AxisMap> maps;
  for (int axis = 0; axis < call.output().rank(); ++axis) {
    maps.push_back(padded_axis(PadMode::kWrap, call.input(0).shape()[axis], 0, 0,
                               call.output().shape()[axis]));
  }
  remap(call.context.pool, call.input(0), maps, {}, call.output());
}

}  // namespace

void add_pad_operators(OperatorTable& table) {
  table.add("Pad", 2, 4, pad_dtype, pad_shapes, run_pad,
            {.attributes = "mode", .moves_elements = pads_with_zero});
  table.add("Tile", 2, 2, dtype_of_first, tile_shapes, run_tile);
}

}  // namespace samebits
