#include "samebits/nodes/operator.h"

#include "samebits/base/float_mode.h"
#include "samebits/base/interrupt.h"
#include "samebits/nodes/weights.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

void check_arity(const Operator& op, const Node& node) {
  if (node.inputs.size() < op.min_inputs || node.inputs.size() > op.max_inputs) {
    throw ValueError("it has ", node.inputs.size(), " inputs, and takes ", op.min_inputs,
                     op.max_inputs == kAnyNumber ? " or more" : concat(" to ", op.max_inputs));
  }
  if (node.outputs.empty() || node.outputs.size() > op.max_outputs) {
    throw ValueError("it has ", node.outputs.size(), " outputs, and samebits gives ",
                     op.max_outputs == 1 ? "one" : "one or more");
  }
}

void finish_output(ValueInfo& info, ValueId id) {
  if (!info.shape) {
    return;
  }
  if (info.shape->size() > kMaxRank) {
    throw ValueError("its output has ", info.shape->size(), " axes; at most ", kMaxRank,
                     " are allowed");
  }
  for (int64_t axis = 0; axis < std::ssize(*info.shape); ++axis) {
    Dim& dim = (*info.shape)[axis];
    if (dim.is_constant() && dim.value() < 0) {
      throw ValueError("its output would have the shape ", *info.shape);
    }
    if (dim.is_unknown() || !dim.is_never_negative()) {
      dim = Dim::opaque(id, axis);
    }
  }
  if (const std::optional<Shape> shape = concrete(*info.shape)) {
    bytes_of(info.dtype, *shape);  // throws if it overflows
  }
  if (info.elements && (info.shape->size() > 1 || !concrete(*info.shape) ||
                        std::ssize(*info.elements) > kMostTrackedElements)) {
    info.elements.reset();
  }
}

}  // namespace

const ValueInfo& Inference::input(size_t index) const {
  if (!has(index)) {
    throw ValueError("its input ", index, " is missing");
  }
  return *inputs_[index];
}

std::optional<Dims> Inference::elements(size_t index) const {
  const ValueInfo& info = input(index);
  expect(index, {DType::kInt64, DType::kInt32});
  if (rank(index) > 1) {
    throw ValueError("its input ", index, " has shape ", shape(index), "; it must be a list");
  }
  if (info.elements) {
    return info.elements;
  }
  Dims known;
  for (int64_t i = 0; i < info.constant.count(); ++i) {
    known.emplace_back(info.constant.integer_at(i));
  }
  if (info.constant) {
    return known;
  }
  const Dim count = product(shape(index));
  if (count.is_constant() && count.value() <= kMostTrackedElements) {
    return unknown_dims(count.value());
  }
  return std::nullopt;
}

std::optional<Ints> Inference::integers(size_t index) const {
  const std::optional<Dims> dims = elements(index);
  if (!dims || !std::ranges::all_of(*dims, &Dim::is_constant)) {
    return std::nullopt;
  }
  Ints values(dims->size());
  std::ranges::transform(*dims, values.begin(), &Dim::value);
  return values;
}

void Inference::expect(size_t index, std::initializer_list<DType> allowed) const {
  if (has(index) && std::ranges::count(allowed, input(index).dtype) == 0) {
    throw TypeError("its input ", index, " is ", input(index).dtype, ", and must be ",
                    join(allowed, " or "));
  }
}

const Tensor& Call::input(size_t index) const {
  static const Tensor absent;
  return index < inputs.size() && inputs[index] != nullptr ? *inputs[index] : absent;
}

std::vector<ValueInfo> infer_outputs(const Node& node, std::span<const ValueInfo* const> inputs) {
  poll_interrupt();
  const Operator& op = operator_of(node);
  const StandardFloatMode mode;
  try {
    check_arity(op, node);
    Inference inference(node, inputs);
    for (size_t index = 0; index < op.min_inputs; ++index) {
      inference.input(index);  // throws if it is left out
    }
    const DType dtype = op.dtype(inference);
    for (size_t index = 0; index < inference.outputs.size(); ++index) {
      const bool differs = index > 0 && index <= op.further_dtypes.size();
      inference.outputs[index].dtype = differs ? op.further_dtypes[index - 1] : dtype;
    }
    // The rule of a node with bodies also gives each output's dtype.
    if (!node.bodies.empty() || std::ranges::all_of(inputs, [](const ValueInfo* input) {
          return input == nullptr || input->shape;
        })) {
      op.shapes(inference);
    }
    for (size_t index = 0; index < node.outputs.size(); ++index) {
      finish_output(inference.outputs[index], node.outputs[index]);
    }
    return std::move(inference.outputs);
  } catch (const Error& error) {
    throw ValueError(error.in_node(node.label()));
  }
}

void run_operator(const Operator& op, const Call& call) {
  poll_interrupt();
  // An empty tensor's other axes can be long enough for a loop over them to look like a hang.
  if (std::ranges::all_of(call.outputs,
                          [](const Tensor* output) { return output->count() == 0; })) {
    return;
  }
  try {
    op.run(call);
  } catch (const Error& error) {
    throw ValueError(error.in_node(call.node.label()));
  } catch (const std::bad_alloc&) {
    throw ValueError(
        {.node = call.node.label(), .reason = "the system has no more memory for the process"});
  }
}

Prepared prepare(const Context& context, const Graph& graph, const Node& node,
                 WeightCache* shared) {
  const Operator& op = operator_of(node);
  if (op.prepare == nullptr) {
    return {};
  }
  std::vector<const Tensor*> inputs;
  for (const ValueId input : node.inputs) {
    inputs.push_back(input == kNoValue ? nullptr : &graph.values[input].constant);
  }
  const StandardFloatMode mode;
  WeightCache own(context, graph);
  return op.prepare({context, node, inputs, {}, nullptr, shared != nullptr ? shared : &own});
}

std::vector<Tensor> evaluate(const Context& context, const Node& node,
                             std::span<const ValueInfo* const> inputs, const void* prepared,
                             uint64_t seed, const std::vector<PagedSegment>* segments) {
  const Operator& op = operator_of(node);
  std::vector<const Tensor*> arguments;
  for (const ValueInfo* input : inputs) {
    arguments.push_back(input == nullptr ? nullptr : &input->constant);
  }
  std::vector<Tensor> results;
  std::vector<Tensor*> outputs;
  results.reserve(node.outputs.size());
  for (const ValueInfo& info : infer_outputs(node, inputs)) {
    const std::optional<Shape> shape = info.shape ? concrete(*info.shape) : std::nullopt;
    if (!shape) {
      throw ValueError("in ", node.label(), ", the inputs do not determine the output's shape");
    }
    outputs.push_back(&results.emplace_back(op.is_view() ? arguments[0]->reshaped(*shape)
                                                         : Tensor(info.dtype, *shape)));
  }
  if (!op.is_view()) {
    const StandardFloatMode mode;
    run_operator(op, {context, node, arguments, outputs, prepared, nullptr, seed, segments});
  }
  return results;
}

Tensor tensor_from_elements(const ValueInfo& info) {
  const std::optional<Shape> shape = info.elements ? concrete(*info.shape) : std::nullopt;
  if (!shape || !std::ranges::all_of(*info.elements, &Dim::is_constant)) {
    return {};
  }
  Tensor tensor(info.dtype, *shape);
  with_type(info.dtype, [&]<typename T>(T) {
    std::transform(info.elements->begin(), info.elements->end(), tensor.data<T>(),
                   [](const Dim& dim) { return convert<T>(dim.value()); });
  });
  return tensor;
}

DType dtype_of_first(const Inference& node) { return node.input(0).dtype; }

DType float32_only(const Inference& node) {
  for (size_t index = 0; index < node.input_count(); ++index) {
    node.expect(index, {DType::kFloat32});
  }
  return DType::kFloat32;
}

void shape_of_first(Inference& node) { node.output().shape = node.shape(0); }

double last_axis_of_first(std::span<const Shape> inputs, const Shape& /*output*/) {
  return static_cast<double>(inputs[0].back());
}

std::array<bool, kMaxRank> mark_axes(std::span<const int64_t> axes, int64_t rank) {
  if (rank > kMaxRank) {
    throw ValueError("its output has ", rank, " axes; at most ", kMaxRank, " are allowed");
  }
  std::array<bool, kMaxRank> marked{};
  for (const int64_t axis : axes) {
    if (std::exchange(marked[normalize_axis(axis, rank)], true)) {
      throw ValueError("axis ", axis, " is given twice");
    }
  }
  return marked;
}

Dims unknown_dims(int64_t rank) {
  Dims dims(rank, Dim::unknown());
  return dims;
}

}  // namespace samebits
