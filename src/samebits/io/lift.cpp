#include "samebits/io/lift.h"

#include <set>

#include "samebits/nodes/onnx_dtype.h"

namespace samebits {

namespace {

// The opsets in which `axes` or `split` became an input, and Softmax stopped flattening.
constexpr int64_t kOpsetWithAxesInputs = 13;
constexpr int64_t kOpsetWithReduceInputs = 18;

using Lift = ValueId (*)(GraphBuilder&, const SourceNode&);

ValueId cast_to(GraphBuilder& graph, ValueId value, DType dtype) {
  return graph[value].dtype == dtype ? value
                                     : graph.emit("Cast", {value}, {{"to", onnx_code(dtype)}});
}

// Drops the attributes that the operator does not read; later opsets have some that 21 lacks.
Node with_known_attributes(Node node) {
  const std::string known = concat(' ', operator_of(node).attributes, ' ');
  std::erase_if(node.attributes, [&](const auto& entry) {
    return known.find(' ' + entry.first + ' ') == std::string::npos;
  });
  return node;
}

void move_attribute_to_input(GraphBuilder& graph, SourceNode& node) {
  const bool is_reduction = node.op.starts_with("Reduce");
  if (!is_reduction && node.op != "Squeeze" && node.op != "Unsqueeze" && node.op != "Split") {
    return;
  }
  const int64_t moved_in =
      is_reduction && node.op != "ReduceSum" ? kOpsetWithReduceInputs : kOpsetWithAxesInputs;
  const Ints* list = node.attributes.find_as<Ints>(node.op == "Split" ? "split" : "axes");
  if (node.opset < moved_in && list != nullptr && node.inputs.size() == 1) {
    node.inputs.push_back(graph.integers(*list));
  }
  if (node.op == "Split" && node.input(1) == kNoValue) {
    node.attributes["num_outputs"] = static_cast<int64_t>(node.output_count);
  }
}

ValueId lift_constant(GraphBuilder& graph, const SourceNode& node) {
  const Attributes& attributes = node.attributes;
  if (const auto* tensor = attributes.find_as<Tensor>("value")) {
    return graph.constant(*tensor);
  }
  if (const auto* real = attributes.find_as<float>("value_float")) {
    return graph.scalar(*real);
  }
  if (const auto* reals = attributes.find_as<std::vector<float>>("value_floats")) {
    return graph.constant(Tensor::of(*reals));
  }
  if (const auto* integer = attributes.find_as<int64_t>("value_int")) {
    return graph.constant(Tensor::filled(DType::kInt64, {}, *integer));
  }
  if (const auto* integers = attributes.find_as<Ints>("value_ints")) {
    return graph.integers(*integers);
  }
  throw ValueError("in ", node.label(),
                   ", the value is missing, sparse or text; only dense numbers are supported");
}

ValueId lift_identity(GraphBuilder& /*graph*/, const SourceNode& node) { return node.input(0); }

ValueId lift_dropout(GraphBuilder& graph, const SourceNode& node) {
  if (node.input(2) != kNoValue && graph[node.input(2)].elements != Dims{0}) {
    throw ValueError("in ", node.label(),
                     ", training mode may be on; export the model in eval mode");
  }
  return node.input(0);
}

ValueId lift_cast_like(GraphBuilder& graph, const SourceNode& node) {
  return cast_to(graph, node.input(0), graph[node.input(1)].dtype);
}

ValueId lift_variadic(GraphBuilder& graph, const SourceNode& node) {
  ValueId result = node.input(0);
  for (size_t index = 1; index < node.inputs.size(); ++index) {
    result = graph.emit(node.op == "Sum" ? "Add" : node.op, {result, node.input(index)});
  }
  return result;
}

ValueId lift_clip(GraphBuilder& graph, const SourceNode& node) {
  const ValueId raised =
      node.input(1) == kNoValue ? node.input(0) : graph.emit("Max", {node.input(0), node.input(1)});
  return node.input(2) == kNoValue ? raised : graph.emit("Min", {raised, node.input(2)});
}

ValueId lift_pow(GraphBuilder& graph, const SourceNode& node) {
  const DType dtype = graph[node.input(0)].dtype;
  const DType common =
      is_floating(dtype) || !is_floating(graph[node.input(1)].dtype) ? dtype : DType::kFloat64;
  const ValueId base = cast_to(graph, node.input(0), common);
  return cast_to(graph, graph.emit("Pow", {base, cast_to(graph, node.input(1), common)}), dtype);
}

ValueId lift_reduce_l2(GraphBuilder& graph, const SourceNode& node) {
  Node sum = node;
  sum.op = "ReduceSum";
  sum.inputs[0] = graph.emit("Mul", {node.input(0), node.input(0)});
  return graph.emit("Sqrt", graph.emit(with_known_attributes(sum), 1));
}

ValueId scaled(GraphBuilder& graph, ValueId value, float factor) {
  return factor == 1 ? value : graph.emit("Mul", {value, graph.scalar(factor)});
}

ValueId swap_last_axes(GraphBuilder& graph, ValueId value) {
  const int rank = graph.rank(value);
  if (rank <= 2) {
    return graph.emit("Transpose", {value});
  }
  Ints order(rank);
  std::generate(order.begin(), order.end(), [axis = 0]() mutable { return axis++; });
  std::swap(order[rank - 1], order[rank - 2]);
  return graph.emit("Transpose", {value}, {{"perm", order}});
}

ValueId lift_gemm(GraphBuilder& graph, const SourceNode& node) {
  const auto operand = [&](size_t index, const char* flag) {
    return node.attributes.integer(flag, 0) != 0 ? swap_last_axes(graph, node.input(index))
                                                 : node.input(index);
  };
  const ValueId product =
      scaled(graph, graph.emit("MatMul", {operand(0, "transA"), operand(1, "transB")}),
             node.attributes.real("alpha", 1));
  const float beta = node.attributes.real("beta", 1);
  return node.input(2) == kNoValue || beta == 0
             ? product
             : graph.emit("Add", {product, scaled(graph, node.input(2), beta)});
}

ValueId lift_softmax(GraphBuilder& graph, const SourceNode& node) {
  const ValueId x = node.input(0);
  const int64_t axis = node.attributes.integer("axis", node.opset < kOpsetWithAxesInputs ? 1 : -1);
  if (node.opset >= kOpsetWithAxesInputs || axis == -1 ||
      (axis >= 0 && axis == graph.rank(x) - 1)) {
    return graph.emit("Softmax", {x}, {{"axis", axis}});
  }
  const ValueId rows = graph.emit("Softmax", {graph.emit("Flatten", {x}, {{"axis", axis}})});
  return graph.emit("Reshape", {rows, graph.emit("Shape", {x})}, {{"allowzero", int64_t{1}}});
}

// The kernel wants a gain and a bias of exactly the normalised shape; ONNX lets them broadcast.
ValueId lift_layer_norm(GraphBuilder& graph, const SourceNode& node) {
  const ValueId x = node.input(0);
  const int64_t axis = node.attributes.integer("axis", -1);
  const int rank = graph.rank(x);
  const auto fits = [&](ValueId value) {
    return value == kNoValue ||
           (axis >= -rank && axis < rank &&
            graph[value].shape == slice(*graph[x].shape, normalize_axis(axis, rank), rank));
  };
  Node norm = with_known_attributes(node);
  if (fits(node.input(1)) && fits(node.input(2))) {
    return graph.emit(norm, 1).front();
  }
  const ValueId shape = graph.emit("Shape", {x}, {{"start", axis}});
  norm.inputs = {
      x, graph.emit("ConstantOfShape", {shape}, {{"value", Tensor::of(std::vector{1.0F})}})};
  const ValueId gained = graph.emit("Mul", {graph.emit(norm, 1).front(), node.input(1)});
  return node.input(2) == kNoValue ? gained : graph.emit("Add", {gained, node.input(2)});
}

struct Lifter {
  size_t required_inputs;
  Lift lift;
};

const std::map<std::string_view, Lifter>& lifters() {
  static const std::map<std::string_view, Lifter> table{
      {"Attention", {3, lift_attention}},
      {"CastLike", {2, lift_cast_like}},
      {"Clip", {1, lift_clip}},
      {"Constant", {0, lift_constant}},
      {"Dropout", {1, lift_dropout}},
      {"Gemm", {2, lift_gemm}},
      {"Identity", {1, lift_identity}},
      {"LayerNormalization", {2, lift_layer_norm}},
      {"Max", {1, lift_variadic}},
      {"Min", {1, lift_variadic}},
      {"Pow", {2, lift_pow}},
      {"ReduceL2", {1, lift_reduce_l2}},
      {"Softmax", {1, lift_softmax}},
      {"Sum", {1, lift_variadic}},
  };
  return table;
}

}  // namespace

bool is_supported_operator(std::string_view op) {
  const Operator* found = find_operator(op);
  return lifters().contains(op) || (found != nullptr && !found->fused);
}

std::vector<std::string> supported_operators() {
  std::set<std::string> names;
  for (const auto& [name, lifter] : lifters()) {
    names.emplace(name);
  }
  for (const Operator* op : all_operators()) {
    if (!op->fused) {
      names.emplace(op->name);
    }
  }
  return {names.begin(), names.end()};
}

std::vector<ValueId> lift(GraphBuilder& graph, SourceNode node) {
  graph.set_node_name(node.name);
  move_attribute_to_input(graph, node);
  const auto found = lifters().find(node.op);
  if (found == lifters().end()) {
    return graph.emit(with_known_attributes(node), node.output_count);
  }
  for (size_t index = 0; index < found->second.required_inputs; ++index) {
    if (node.input(index) == kNoValue) {
      throw ValueError("in ", node.label(), ", its input ", index, " is missing");
    }
  }
  if (node.output_count > 1) {
    throw ValueError("in ", node.label(),
                     ", only the first output is supported, and the model uses others");
  }
  return {found->second.lift(graph, node)};
}

}  // namespace samebits
