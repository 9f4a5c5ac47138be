// The operators that make a signal, of noise or a window, in float32 and then in the wanted dtype.
#include <numbers>

#include "samebits/nodes/onnx_dtype.h"
#include "samebits/onnx/lift_formula.h"

namespace samebits::lifts {

namespace {

DType wanted_dtype(const Source& node, const char* attribute, DType fallback) {
  return dtype_from_onnx(node.attributes.integer(attribute, onnx_code(fallback)));
}

Expr draw_like(const Source& node, const std::string& op, Expr like) {
  Source in_float32 = node;
  in_float32.attributes["dtype"] = onnx_code(DType::kFloat32);
  return in_float32.emit_like(op, {like});
}

Expr as_floats(const Source& node, Expr drawn, DType fallback) {
  const DType dtype = wanted_dtype(node, "dtype", fallback);
  node.require(is_floating(dtype), "the output would be ", dtype, "; dtype must name a float type");
  return cast_to(drawn, dtype);
}

Expr lift_random_like(const Source& node) {
  return as_floats(node, draw_like(node, node.op, node[0]), node[0]->dtype);
}

Expr lift_random(const Source& node) {
  const Ints* shape = node.attributes.find_as<Ints>("shape");
  node.require(shape != nullptr, "the attribute 'shape' is missing");
  const Expr like = emit("ConstantOfShape", {node.constant(*shape)});
  return as_floats(node, draw_like(node, node.op + "Like", like), DType::kFloat32);
}

Expr lift_bernoulli(const Source& node) {
  const Expr drawn = cast_to(draw_like(node, "RandomUniformLike", node[0]), node[0]->dtype);
  return cast_to(emit("Less", {drawn, node[0]}), wanted_dtype(node, "dtype", node[0]->dtype));
}

// The class is the number of running sums of the probabilities that a uniform draw reaches.
Expr lift_multinomial(const Source& node) {
  node.require(node[0].rank() < 0 || node[0].rank() == 2, "the input has ", node[0].rank(),
               " axes; it must be [batch, classes]");
  const Expr sums = emit("CumSum", {unsqueezed(emit("Softmax", {node[0]}), {1}), 2});
  const Expr shape =
      join_lists({size_of_axis(node[0], 0), Ints{node.attributes.integer("sample_size", 1), 1}});
  const Expr drawn = draw_like(node, "RandomUniformLike", emit("ConstantOfShape", {shape}));
  const Expr total = emit("Gather", {sums, Ints{-1}}, {{"axis", 2}});
  const Expr reached = emit("LessOrEqual", {sums, drawn * total});
  const Expr classes =
      emit("ReduceSum", {cast_to(reached, DType::kInt64), Ints{2}}, {{"keepdims", 0}});
  return cast_to(classes, wanted_dtype(node, "dtype", DType::kInt32));
}

// The constant of a window, and the factor of its first cosine.
std::pair<float, float> window_terms(const Source& node) {
  constexpr int64_t kOpsetWithHammingAttributes = 29;
  if (node.op != "HammingWindow") {
    return {0.5F, 0.5F};
  }
  if (node.opset < kOpsetWithHammingAttributes) {
    return {25.0F / 46, 21.0F / 46};
  }
  return {node.attributes.real("alpha", 0.54F), node.attributes.real("beta", 0.46F)};
}

Expr lift_window(const Source& node) {
  const Expr size = cast_to(node[0], DType::kInt64);
  const Expr period =
      cast_to(node.attributes.integer("periodic", 1) != 0 ? size : size - 1, DType::kFloat32);
  const Expr step = 2 * std::numbers::pi_v<float> / period;
  const Expr angles = cast_to(positions_up_to(size), DType::kFloat32) * step;
  const Expr cosines = emit("Cos", {angles});
  const auto [alpha, beta] = window_terms(node);
  Expr window = alpha - cosines * beta;
  if (node.op == "BlackmanWindow") {
    window = window + (emit("Cos", {angles * 2.0F}) - 1.0F) * 0.08F;
  }
  return cast_to(window, wanted_dtype(node, "output_datatype", DType::kFloat32));
}

}  // namespace

std::vector<Lift> signal_lifts() {
  return {
      {"Bernoulli", 1, lift_bernoulli},           {"BlackmanWindow", 1, lift_window},
      {"HammingWindow", 1, lift_window},          {"HannWindow", 1, lift_window},
      {"Multinomial", 1, lift_multinomial},       {"RandomNormal", 0, lift_random},
      {"RandomNormalLike", 1, lift_random_like},  {"RandomUniform", 0, lift_random},
      {"RandomUniformLike", 1, lift_random_like},
  };
}

}  // namespace samebits::lifts
