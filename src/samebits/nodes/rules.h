// Pieces that the operators' rules and run functions share.
#pragma once
#include "samebits/nodes/operator.h"
#include "samebits/ops/strided.h"

namespace samebits {

// An attribute that names one of a few choices. `names` are in the order of Choice's values, and
// the first is the default.
template <typename Choice>
Choice choice_of(const Node& node, std::string_view attribute,
                 std::initializer_list<std::string_view> names) {
  const std::string_view name = node.attributes.text(attribute, *names.begin());
  const auto* found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    throw ValueError(std::string(attribute), " is '", name, "'; it must be ", join(names, " or "));
  }
  return static_cast<Choice>(found - names.begin());
}

// The attribute `axis`, counted from the front of `rank` axes.
inline int axis_of(const Node& node, int rank, int64_t fallback) {
  return normalize_axis(node.attributes.integer("axis", fallback), rank);
}

// Most dtype rules are declared by a check for each input in turn, as in
// `like_first<computable, one_of<DType::kInt64>>`. A check throws TypeError.
using InputCheck = void (*)(const Inference& node, size_t index);

template <DType... Allowed>
void one_of(const Inference& node, size_t index) {
  node.expect(index, {Allowed...});
}
inline void as_first(const Inference& node, size_t index) {
  node.expect(index, {node.input(0).dtype});
}
// Not a dtype that is only stored, such as float16.
inline void computable(const Inference& node, size_t index) {
  with_type(node.input(index).dtype, [](auto) {});
}

// The output has the first input's dtype.
template <InputCheck... Checks>
DType like_first(const Inference& node) {
  [[maybe_unused]] size_t index = 0;
  (Checks(node, index++), ...);
  return node.input(0).dtype;
}

template <DType Output, InputCheck... Checks>
DType gives(const Inference& node) {
  like_first<Checks...>(node);
  return Output;
}

inline void broadcast_shapes(Inference& node) {
  Dims& shape = node.output().shape.emplace(node.shape(0));
  for (size_t index = 1; index < node.input_count(); ++index) {
    shape = broadcast(shape, node.shape(index));
  }
}

// Covers the output with runs, in which up to three inputs are read as if they were broadcast.
inline void for_each_broadcast_run(const Call& call, FunctionRef<void(const StridedRun&)> visit) {
  const auto strides = [&](size_t index) {
    return broadcast_strides(call.input(index).shape(), call.output().rank());
  };
  for_each_strided_run(call.context.pool, call.output().shape(),
                       {strides(0), strides(1), strides(2)}, visit);
}

}  // namespace samebits
