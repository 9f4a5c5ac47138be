#include "samebits/onnx/lift.h"

#include <set>

#include "samebits/nodes/choice.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/onnx/lift_optimized.h"
#include "samebits/onnx/lift_quantized.h"
#include "samebits/onnx/lift_vision.h"

namespace samebits {

namespace {

constexpr int64_t kOpsetWithBoolMask = 10;
constexpr int64_t kOpsetWithSoftmaxAxis = 13;
// Sum and Einsum, among others, become nodes for each input before the reader can count them.
constexpr size_t kMostLiftedInputs = 10'000;

using Lift = ValueId (*)(GraphBuilder&, const SourceNode&);
// Gives at least the outputs that are used, or else all that samebits has.
using LiftOfSeveral = std::vector<ValueId> (*)(GraphBuilder&, const SourceNode&);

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
    return integer_scalar(graph, *integer);
  }
  if (const auto* integers = attributes.find_as<Ints>("value_ints")) {
    return graph.integers(*integers);
  }
  throw ValueError("in ", node.label(),
                   ", the value is missing, sparse or text; only dense numbers are supported");
}

ValueId lift_identity(GraphBuilder& /*graph*/, const SourceNode& node) { return node.input(0); }

std::vector<ValueId> lift_dropout(GraphBuilder& graph, const SourceNode& node) {
  if (node.input(2) != kNoValue && graph[node.input(2)].elements != Dims{0}) {
    throw ValueError("in ", node.label(),
                     ", training mode may be on; export the model in eval mode");
  }
  const ValueId x = node.input(0);
  if (node.output_count == 1) {
    return {x};
  }
  const ValueId kept = graph.emit("ConstantOfShape", {graph.emit("Shape", {x})},
                                  {{"value", Tensor::filled(DType::kBool, {1}, uint8_t{1})}});
  return {x, node.opset < kOpsetWithBoolMask ? cast_to(graph, kept, graph[x].dtype) : kept};
}

ValueId lift_cast_like(GraphBuilder& graph, const SourceNode& node) {
  return cast_to(graph, node.input(0), graph[node.input(1)].dtype);
}

ValueId lift_variadic(GraphBuilder& graph, const SourceNode& node) {
  ValueId result = node.input(0);
  for (size_t index = 1; index < node.inputs.size(); ++index) {
    result = graph.emit(node.op == "Max" || node.op == "Min" ? node.op : "Add",
                        {result, node.input(index)});
  }
  return result;
}

ValueId number_like(GraphBuilder& graph, float number, ValueId x) {
  return cast_to(graph, graph.scalar(number), graph[x].dtype);
}

ValueId lift_mean(GraphBuilder& graph, const SourceNode& node) {
  const ValueId sum = lift_variadic(graph, node);
  return graph.emit("Div", {sum, number_like(graph, static_cast<float>(node.inputs.size()), sum)});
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

// Reduces x as `node` reduces its own input.
ValueId reduce_like(GraphBuilder& graph, Node node, const char* op, ValueId x) {
  node.op = op;
  node.inputs[0] = x;
  return graph.emit(with_known_attributes(std::move(node)), 1).front();
}

ValueId lift_reduce_l1(GraphBuilder& graph, const SourceNode& node) {
  return reduce_like(graph, node, "ReduceSum", graph.emit("Abs", {node.input(0)}));
}

ValueId lift_reduce_sum_square(GraphBuilder& graph, const SourceNode& node) {
  return reduce_like(graph, node, "ReduceSum", graph.emit("Mul", {node.input(0), node.input(0)}));
}

ValueId lift_reduce_l2(GraphBuilder& graph, const SourceNode& node) {
  return graph.emit("Sqrt", {lift_reduce_sum_square(graph, node)});
}

ValueId lift_reduce_log_sum(GraphBuilder& graph, const SourceNode& node) {
  return graph.emit("Log", {reduce_like(graph, node, "ReduceSum", node.input(0))});
}

// The largest element is taken out first, unless it is infinite, so that exp cannot overflow.
ValueId lift_reduce_log_sum_exp(GraphBuilder& graph, const SourceNode& node) {
  Node keeping = node;
  keeping.attributes["keepdims"] = int64_t{1};
  const ValueId largest = reduce_like(graph, keeping, "ReduceMax", node.input(0));
  const ValueId shift =
      graph.emit("Where", {graph.emit("IsInf", {largest}), graph.scalar(0), largest});
  const ValueId terms = graph.emit("Exp", {graph.emit("Sub", {node.input(0), shift})});
  return graph.emit("Add", {graph.emit("Log", {reduce_like(graph, node, "ReduceSum", terms)}),
                            reduce_like(graph, node, "ReduceMax", shift)});
}

ValueId scaled(GraphBuilder& graph, ValueId value, float factor) {
  return factor == 1 ? value : graph.emit("Mul", {value, graph.scalar(factor)});
}

ValueId lift_swish(GraphBuilder& graph, const SourceNode& node) {
  const ValueId x = node.input(0);
  const ValueId gate = graph.emit("Sigmoid", {scaled(graph, x, node.attributes.real("alpha", 1))});
  return graph.emit("Mul", {x, gate});
}

ValueId lift_swiglu(GraphBuilder& graph, const SourceNode& node) {
  return graph.emit("Mul", {lift_swish(graph, node), node.input(1)});
}

ValueId lift_geglu(GraphBuilder& graph, const SourceNode& node) {
  const std::string form(node.attributes.text("approximate", "none"));
  return graph.emit("Mul",
                    {graph.emit("Gelu", {node.input(0)}, {{"approximate", form}}), node.input(1)});
}

// DepthToSpace and SpaceToDepth: split the axes that hold blocks, move those, and join again.
ValueId lift_blocks(GraphBuilder& graph, const SourceNode& node) {
  const ValueId x = node.input(0);
  const int64_t size = node.attributes.integer("blocksize");
  const bool blocks_first = choice_of<int>(node, "mode", {"DCR", "CRD"}) == 0;
  if (size < 1 || (graph.rank(x) >= 0 && graph.rank(x) != 4)) {
    throw ValueError("in ", node.label(), ", blocksize is ", size,
                     "; it must be positive, and the input must have 4 axes");
  }
  const ValueId side = graph.integers({size});
  const ValueId area = graph.emit("Mul", {side, side});
  const bool spreads = node.op == "DepthToSpace";
  const ValueId batch = size_of_axis(graph, x, 0);
  const ValueId depth = size_of_axis(graph, x, 1);
  const ValueId height = size_of_axis(graph, x, 2);
  const ValueId width = size_of_axis(graph, x, 3);
  const ValueId new_depth = graph.emit(spreads ? "Div" : "Mul", {depth, area});
  const ValueId new_height = graph.emit(spreads ? "Mul" : "Div", {height, side});
  const ValueId new_width = graph.emit(spreads ? "Mul" : "Div", {width, side});
  std::vector<ValueId> split{batch, depth, new_height, side, new_width, side};
  Ints order = blocks_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4};
  if (spreads) {
    split = {batch, side, side, height, width};
    split.insert(split.begin() + (blocks_first ? 3 : 1), new_depth);
    order = blocks_first ? Ints{0, 3, 4, 1, 5, 2} : Ints{0, 1, 4, 2, 5, 3};
  }
  const ValueId moved = graph.emit("Transpose", {reshape_to(graph, x, split)}, {{"perm", order}});
  return reshape_to(graph, moved, {batch, new_depth, new_height, new_width});
}

// Its inputs and attributes are Resize's by now.
ValueId lift_upsample(GraphBuilder& graph, const SourceNode& node) {
  Node resize = node;
  resize.op = "Resize";
  return graph.emit(with_known_attributes(resize), 1).front();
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

// Softmax and LogSoftmax once took all the axes from `axis` on as one.
ValueId lift_softmax(GraphBuilder& graph, const SourceNode& node) {
  const ValueId x = node.input(0);
  const int64_t axis = node.attributes.integer("axis", node.opset < kOpsetWithSoftmaxAxis ? 1 : -1);
  if (node.opset >= kOpsetWithSoftmaxAxis || axis == -1 ||
      (axis >= 0 && axis == graph.rank(x) - 1)) {
    return graph.emit(node.op, {x}, {{"axis", axis}});
  }
  const ValueId rows = graph.emit(node.op, {graph.emit("Flatten", {x}, {{"axis", axis}})});
  return graph.emit("Reshape", {rows, graph.emit("Shape", {x})}, {{"allowzero", int64_t{1}}});
}

struct Lifter {
  size_t required_inputs;
  std::variant<Lift, LiftOfSeveral> lift;
};

const std::map<std::string_view, Lifter>& lifters() {
  static const std::map<std::string_view, Lifter> table{
      {"Attention", {3, lift_attention}},
      {"BatchNormalization", {5, lift_batch_norm}},
      {"CastLike", {2, lift_cast_like}},
      {"Clip", {1, lift_clip}},
      {"Constant", {0, lift_constant}},
      {"DepthToSpace", {1, lift_blocks}},
      {"Dropout", {1, lift_dropout}},
      {"Einsum", {1, lift_einsum}},
      {"GRU", {3, lift_recurrent}},
      {"GeGLU", {2, lift_geglu}},
      {"Gemm", {2, lift_gemm}},
      {"HardSigmoid", {1, lift_hard_sigmoid}},
      {"Identity", {1, lift_identity}},
      {"LSTM", {3, lift_recurrent}},
      {"LayerNormalization", {2, lift_layer_norm}},
      {"LogSoftmax", {1, lift_softmax}},
      {"Max", {1, lift_variadic}},
      {"Mean", {1, lift_mean}},
      {"Min", {1, lift_variadic}},
      {"Pow", {2, lift_pow}},
      {"QLinearConv", {8, lift_qlinear_conv}},
      {"QLinearMatMul", {8, lift_qlinear_matmul}},
      {"RMSNormalization", {2, lift_rms_norm}},
      {"RNN", {3, lift_recurrent}},
      {"ReduceL1", {1, lift_reduce_l1}},
      {"ReduceL2", {1, lift_reduce_l2}},
      {"ReduceLogSum", {1, lift_reduce_log_sum}},
      {"ReduceLogSumExp", {1, lift_reduce_log_sum_exp}},
      {"ReduceSumSquare", {1, lift_reduce_sum_square}},
      {"Softmax", {1, lift_softmax}},
      {"SpaceToDepth", {1, lift_blocks}},
      {"Sum", {1, lift_variadic}},
      {"SwiGLU", {2, lift_swiglu}},
      {"Swish", {1, lift_swish}},

      {"Upsample", {1, lift_upsample}},
      {"com.microsoft.Attention", {2, lift_packed_attention}},
      {"com.microsoft.BiasGelu", {2, lift_biased_gelu}},
      {"com.microsoft.DequantizeLinear", {2, lift_as_standard}},
      {"com.microsoft.EmbedLayerNormalization", {1, lift_embed_layer_norm}},
      {"com.microsoft.FastGelu", {1, lift_biased_gelu}},
      {"com.microsoft.FusedConv", {2, lift_with_activation}},
      {"com.microsoft.FusedGemm", {2, lift_with_activation}},
      {"com.microsoft.FusedMatMul", {2, lift_fused_matmul}},
      {"com.microsoft.Gelu", {1, lift_biased_gelu}},
      {"com.microsoft.MultiHeadAttention", {3, lift_multi_head_attention}},
      {"com.microsoft.MatMulNBits", {3, lift_matmul_nbits}},
      {"com.microsoft.QGemm", {2, lift_qgemm}},
      {"com.microsoft.QLinearAdd", {2, lift_qlinear_binary}},
      {"com.microsoft.QLinearAveragePool", {2, lift_qlinear_unary}},
      {"com.microsoft.QLinearConcat", {3, lift_qlinear_concat}},
      {"com.microsoft.QLinearGlobalAveragePool", {2, lift_qlinear_unary}},
      {"com.microsoft.QLinearMul", {2, lift_qlinear_binary}},
      {"com.microsoft.QLinearSigmoid", {2, lift_qlinear_unary}},
      {"com.microsoft.QLinearSoftmax", {2, lift_qlinear_unary}},
      {"com.microsoft.QuantizeLinear", {2, lift_as_standard}},
      {"com.microsoft.QuickGelu", {1, lift_quick_gelu}},
      {"com.microsoft.SkipLayerNormalization", {3, lift_skip_layer_norm}},
  };
  return table;
}

}  // namespace

ValueId cast_to(GraphBuilder& graph, ValueId value, DType dtype) {
  return graph[value].dtype == dtype ? value
                                     : graph.emit("Cast", {value}, {{"to", onnx_code(dtype)}});
}

ValueId integer_scalar(GraphBuilder& graph, int64_t value) {
  return graph.constant(Tensor::filled(DType::kInt64, {}, value));
}

ValueId add_if_given(GraphBuilder& graph, ValueId x, ValueId term) {
  return term == kNoValue ? x : graph.emit("Add", {x, term});
}

ValueId size_of_axis(GraphBuilder& graph, ValueId x, int64_t axis) {
  return graph.emit("Shape", {x}, {{"start", axis}, {"end", axis == -1 ? INT64_MAX : axis + 1}});
}

ValueId join_lists(GraphBuilder& graph, std::vector<ValueId> lists) {
  return lists.empty() ? graph.integers({})
                       : graph.emit("Concat", std::move(lists), {{"axis", int64_t{0}}});
}

ValueId reshape_to(GraphBuilder& graph, ValueId x, std::vector<ValueId> lists) {
  return graph.emit("Reshape", {x, join_lists(graph, std::move(lists))},
                    {{"allowzero", int64_t{1}}});
}

Node with_known_attributes(Node node) {
  const std::string known = concat(' ', operator_of(node).attributes, ' ');
  std::erase_if(node.attributes, [&](const auto& entry) {
    return known.find(' ' + entry.first + ' ') == std::string::npos;
  });
  return node;
}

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
  upgrade_old_form(graph, node);
  const auto found = lifters().find(node.op);
  if (found == lifters().end()) {
    return graph.emit(with_known_attributes(node), node.output_count);
  }
  if (node.inputs.size() > kMostLiftedInputs) {
    throw ValueError("in ", node.label(), ", there are ", node.inputs.size(), " inputs; at most ",
                     kMostLiftedInputs, " are allowed");
  }
  for (size_t index = 0; index < found->second.required_inputs; ++index) {
    if (node.input(index) == kNoValue) {
      throw ValueError("in ", node.label(), ", its input ", index, " is missing");
    }
  }
  const auto& function = found->second.lift;
  std::vector<ValueId> results = std::holds_alternative<Lift>(function)
                                     ? std::vector{std::get<Lift>(function)(graph, node)}
                                     : std::get<LiftOfSeveral>(function)(graph, node);
  if (results.size() < node.output_count) {
    throw ValueError("in ", node.label(), ", the model uses ", node.output_count,
                     " outputs, and samebits gives ", results.size());
  }
  return results;
}

}  // namespace samebits
