// ONNX's operators that are short formulas of others.
#include <numeric>

#include "samebits/nodes/rules.h"
#include "samebits/onnx/lift_formula.h"

namespace samebits::lifts {

namespace {

constexpr int64_t kOpsetWithBoolMask = 10;
constexpr int64_t kOpsetWithSoftmaxAxis = 13;

Expr lift_constant(const Source& node) {
  const Attributes& attributes = node.attributes;
  if (const auto* tensor = attributes.find_as<Tensor>("value")) {
    return node.constant(*tensor);
  }
  if (const auto* real = attributes.find_as<float>("value_float")) {
    return node.constant(*real);
  }
  if (const auto* reals = attributes.find_as<std::vector<float>>("value_floats")) {
    return node.constant(Tensor::of(*reals));
  }
  if (const auto* integer = attributes.find_as<int64_t>("value_int")) {
    return node.constant(*integer);
  }
  node.require(attributes.contains("value_ints"),
               "the value is missing, sparse or text; only dense numbers are supported");
  return node.constant(*attributes.find_as<Ints>("value_ints"));
}

Expr lift_identity(const Source& node) { return node[0]; }
Expr lift_cast_like(const Source& node) { return cast_to(node[0], node[1]->dtype); }

// By now the inputs and attributes are Resize's.
Expr lift_upsample(const Source& node) {
  return node.emit_like("Resize", {node[0], node[1], node[2]});
}

Exprs lift_dropout(const Source& node) {
  node.require(!node[2] || node[2]->elements == Dims{0},
               "training mode may be on; export the model in eval mode");
  const Expr x = node[0];
  if (node.output_count == 1) {
    return {x};
  }
  const Expr kept = filled(emit("Shape", {x}), Tensor::filled(DType::kBool, {1}, uint8_t{1}));
  return {x, node.opset < kOpsetWithBoolMask ? cast_to(kept, x->dtype) : kept};
}

Expr lift_variadic(const Source& node) {
  Expr result = node[0];
  for (size_t index = 1; index < node.inputs.size(); ++index) {
    result = emit(node.op == "Max" || node.op == "Min" ? node.op : "Add", {result, node[index]});
  }
  return result;
}

Expr lift_mean(const Source& node) {
  const Expr sum = lift_variadic(node);
  return sum / cast_to(node.constant(static_cast<float>(node.inputs.size())), sum->dtype);
}

Expr lift_clip(const Source& node) {
  const Expr raised = node[1] ? emit("Max", {node[0], node[1]}) : node[0];
  return node[2] ? emit("Min", {raised, node[2]}) : raised;
}

Expr lift_pow(const Source& node) {
  const DType dtype = node[0]->dtype;
  const DType common = is_floating(dtype) || !is_floating(node[1]->dtype) ? dtype : DType::kFloat64;
  return cast_to(emit("Pow", {cast_to(node[0], common), cast_to(node[1], common)}), dtype);
}

// Reduces x along the axes that `node` reduces.
Expr reduced(const Source& node, const char* op, Expr x) {
  Exprs inputs = exprs_of(*node.graph, node.inputs);
  inputs[0] = x;
  return node.emit_like(op, inputs);
}

Expr sum_of(const Source& node, Expr x) { return reduced(node, "ReduceSum", x); }
Expr lift_l1(const Source& node) { return sum_of(node, emit("Abs", {node[0]})); }
Expr lift_sum_square(const Source& node) { return sum_of(node, node[0] * node[0]); }
Expr lift_l2(const Source& node) { return emit("Sqrt", {lift_sum_square(node)}); }
Expr lift_log_sum(const Source& node) { return emit("Log", {sum_of(node, node[0])}); }

// The largest element is taken out first, unless it is infinite, so that exp cannot overflow.
Expr lift_log_sum_exp(const Source& node) {
  Source keeping = node;
  keeping.attributes["keepdims"] = 1;
  const Expr largest = reduced(keeping, "ReduceMax", node[0]);
  const Expr shift = emit("Where", {emit("IsInf", {largest}), 0.0F, largest});
  const Expr rest = emit("Log", {sum_of(node, emit("Exp", {node[0] - shift}))});
  return rest + reduced(node, "ReduceMax", shift);
}

Expr scaled(Expr x, float factor) { return factor == 1 ? x : x * factor; }

Expr lift_swish(const Source& node) {
  return node[0] * emit("Sigmoid", {scaled(node[0], node.attributes.real("alpha", 1))});
}

Expr lift_swiglu(const Source& node) { return lift_swish(node) * node[1]; }

Expr lift_geglu(const Source& node) {
  const std::string form(node.attributes.text("approximate", "none"));
  return emit("Gelu", {node[0]}, {{"approximate", form}}) * node[1];
}

Expr lift_hard_sigmoid(const Source& node) {
  const Expr sloped = node[0] * node.attributes.real("alpha", 0.2F);
  return clamped(sloped + node.attributes.real("beta", 0.5F), 0, 1);
}

// DepthToSpace and SpaceToDepth: split the axes that hold blocks, move those, and join again.
Expr lift_blocks(const Source& node) {
  const Expr x = node[0];
  const int64_t size = node.attributes.integer("blocksize");
  const bool blocks_first = choice_of<int>(node, "mode", {"DCR", "CRD"}) == 0;
  node.require(size >= 1 && (x.rank() < 0 || x.rank() == 4), "blocksize is ", size,
               "; it must be positive, and the input must have 4 axes");
  const Expr side = node.constant(Ints{size});
  const Expr area = side * side;
  const bool spreads = node.op == "DepthToSpace";
  const auto [batch, depth, height, width] =
      std::array{size_of_axis(x, 0), size_of_axis(x, 1), size_of_axis(x, 2), size_of_axis(x, 3)};
  const Expr new_depth = spreads ? depth / area : depth * area;
  const Expr new_height = spreads ? height * side : height / side;
  const Expr new_width = spreads ? width * side : width / side;
  Operands split{batch, depth, new_height, side, new_width, side};
  Ints order = blocks_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4};
  if (spreads) {
    split = {batch, side, side, height, width};
    split.insert(split.begin() + (blocks_first ? 3 : 1), new_depth);
    order = blocks_first ? Ints{0, 3, 4, 1, 5, 2} : Ints{0, 1, 4, 2, 5, 3};
  }
  return reshape_to(transposed(reshape_to(x, split), order),
                    {batch, new_depth, new_height, new_width});
}

Expr swap_last_axes(Expr x) {
  if (x.rank() <= 2) {
    return emit("Transpose", {x});
  }
  Ints order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::reverse(order.end() - 2, order.end());
  return transposed(x, order);
}

Expr lift_gemm(const Source& node) {
  const Expr a = node.flag("transA") ? swap_last_axes(node[0]) : node[0];
  const Expr b = node.flag("transB") ? swap_last_axes(node[1]) : node[1];
  const Expr product = scaled(emit("MatMul", {a, b}), node.attributes.real("alpha", 1));
  const float beta = node.attributes.real("beta", 1);
  return node[2] && beta != 0 ? product + scaled(node[2], beta) : product;
}

// Softmax and LogSoftmax once took all the axes from `axis` on as one.
Expr lift_softmax(const Source& node) {
  const Expr x = node[0];
  const int64_t axis = node.attributes.integer("axis", node.opset < kOpsetWithSoftmaxAxis ? 1 : -1);
  if (node.opset >= kOpsetWithSoftmaxAxis || axis == -1 || (axis >= 0 && axis == x.rank() - 1)) {
    return emit(node.op, {x}, {{"axis", axis}});
  }
  const Expr rows = emit(node.op, {emit("Flatten", {x}, {{"axis", axis}})});
  return emit("Reshape", {rows, emit("Shape", {x})}, {{"allowzero", 1}});
}

float epsilon_of(const Source& node) { return node.attributes.real("epsilon", 1e-5F); }

// x * gain + shift, which passes fold into a convolution that comes before it.
Expr lift_batch_norm(const Source& node) {
  enum Input : uint8_t { kX, kScale, kBias, kMean, kVariance };
  node.require(!node.flag("training_mode"), "training mode is on; export the model in eval mode");
  node.require(node[kX].rank() >= 1,
               "the input's number of axes is not known; declare the shapes of the model's inputs");
  Ints by_channel(std::max(node[kX].rank() - 1, 1), 1);
  by_channel[0] = -1;
  const Expr gain = node[kScale] / emit("Sqrt", {node[kVariance] + epsilon_of(node)});
  const Expr shift = node[kBias] - node[kMean] * gain;
  const Expr gained = node[kX] * reshaped(gain, by_channel);
  return gained + reshaped(shift, by_channel);
}

// The mean over the node's axis and those after it, which stay, with size 1.
Expr trailing_mean(const Source& node, Expr x) {
  const int64_t axis = node.attributes.integer("axis", -1);
  normalize_axis(axis, x.rank() >= 0 ? x.rank() : kMaxRank);  // throws if it is out of range
  if (axis >= 0 && x.rank() < 0) {
    return emit("ReduceMean", {x, emit("Range", {axis, emit("Size", {emit("Shape", {x})}), 1})});
  }
  Ints axes(axis < 0 ? -axis : x.rank() - axis);
  std::iota(axes.begin(), axes.end(), -std::ssize(axes));
  return emit("ReduceMean", {x, axes});
}

Expr root_mean_square(const Source& node, Expr x) {
  return emit("Sqrt", {trailing_mean(node, x * x) + epsilon_of(node)});
}

Expr lift_rms_norm(const Source& node) {
  return node[0] / root_mean_square(node, node[0]) * node[1];
}

// The kernel wants a gain and a bias of exactly the normalised shape; ONNX lets them broadcast.
Expr normalise_layer(const Source& node) {
  const Expr x = node[0];
  const int64_t axis = node.attributes.integer("axis", -1);
  const int rank = x.rank();
  const auto fits = [&](Expr operand) {
    return !operand || (axis >= -rank && axis < rank &&
                        operand->shape == slice(*x->shape, normalize_axis(axis, rank), rank));
  };
  if (fits(node[1]) && fits(node[2])) {
    return node.emit_like(node.op, exprs_of(*node.graph, node.inputs));
  }
  const Expr ones = filled(emit("Shape", {x}, {{"start", axis}}), Tensor::of(std::vector{1.0F}));
  return add_if_given(node.emit_like(node.op, {x, ones}) * node[1], node[2]);
}

Exprs lift_layer_norm(const Source& node) {
  const Expr normalised = normalise_layer(node);
  if (node.output_count == 1) {
    return {normalised};
  }
  const Expr mean = trailing_mean(node, node[0]);
  return {normalised, mean, emit("Reciprocal", {root_mean_square(node, node[0] - mean)})};
}

}  // namespace

std::vector<Lift> standard_lifts() {
  return {
      {"Attention", 3, lift_attention},
      {"BatchNormalization", 5, lift_batch_norm},
      {"CastLike", 2, lift_cast_like},
      {"Clip", 1, lift_clip},
      {"Constant", 0, lift_constant},
      {"DepthToSpace", 1, lift_blocks},
      {"Dropout", 1, lift_dropout},
      {"Einsum", 1, lift_einsum},
      {"GRU", 3, lift_recurrent},
      {"GeGLU", 2, lift_geglu},
      {"Gemm", 2, lift_gemm},
      {"HardSigmoid", 1, lift_hard_sigmoid},
      {"Identity", 1, lift_identity},
      {"LSTM", 3, lift_recurrent},
      {"LayerNormalization", 2, lift_layer_norm},
      {"LogSoftmax", 1, lift_softmax},
      {"Max", 1, lift_variadic},
      {"Mean", 1, lift_mean},
      {"Min", 1, lift_variadic},
      {"Pow", 2, lift_pow},
      {"RMSNormalization", 2, lift_rms_norm},
      {"RNN", 3, lift_recurrent},
      {"ReduceL1", 1, lift_l1},
      {"ReduceL2", 1, lift_l2},
      {"ReduceLogSum", 1, lift_log_sum},
      {"ReduceLogSumExp", 1, lift_log_sum_exp},
      {"ReduceSumSquare", 1, lift_sum_square},
      {"RotaryEmbedding", 3, lift_rotary},
      {"Softmax", 1, lift_softmax},
      {"SpaceToDepth", 1, lift_blocks},
      {"Sum", 1, lift_variadic},
      {"SwiGLU", 2, lift_swiglu},
      {"Swish", 1, lift_swish},
      {"Upsample", 1, lift_upsample},
  };
}

}  // namespace samebits::lifts
