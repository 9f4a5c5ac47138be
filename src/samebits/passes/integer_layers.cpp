// Products and convolutions between dequantize and quantize nodes, as exact integer products.
#include <cmath>

#include "samebits/nodes/codes.h"
#include "samebits/nodes/convolution.h"
#include "samebits/passes/operands.h"

namespace samebits {

namespace {

using Input = ConvolutionInput;

// Tools multiply the two scales in float32 or in float64, so a bias's scale may be off by rounding.
constexpr float kSameUnit = 1e-6F;

// A file's int32 bias as it stands, if it is in the sums' units; else the bias as floats.
ValueId bias_for(Rewriter& graph, const Node& layer, ValueId bias) {
  const Node* dequantize = graph.producer(bias, "DequantizeLinear");
  if (dequantize == nullptr) {
    return bias;
  }
  const Tensor& codes = graph[dequantize->input(0)].constant;
  const Tensor& units = graph[dequantize->input(1)].constant;
  const Tensor& scales = graph[layer.inputs[Input::kWeightScale]].constant;
  const std::optional<float> input_scale = graph.scalar_of(layer.inputs[Input::kScale]);
  bool fits = input_scale && codes.dtype() == DType::kInt32;
  for (int64_t i = 0; fits && i < codes.count(); ++i) {
    const float unit = *input_scale * scales.data<float>()[i % scales.count()];
    const Tensor& zero_points =
        dequantize->input(2) == kNoValue ? Tensor() : graph[dequantize->input(2)].constant;
    fits = std::abs(units.data<float>()[i % units.count()] - unit) <= kSameUnit * std::abs(unit) &&
           (!zero_points || zero_points.integer_at(i % zero_points.count()) == 0);
  }
  return fits && units.rank() <= 1
             ? dequantize->input(0)
             : graph.compute(dequantize->op, dequantize->inputs, dequantize->attributes);
}

// A layer over codes, with nothing after its bias. `scale` is for the scale of its input.
Pattern open_integer_layer(const Pattern& bias, const Pattern& scale) {
  const auto is_open = [](const Node& node) {
    return is_fused_convolution(node) && has_plain_float_result(node);
  };
  return op(is_open, {any().dtype(DType::kUInt8), any(), bias, any(), scale}).once().as("layer");
}

bool is_fixed_matrix(Rewriter& graph, ValueId x) {
  return graph.rank(x) == 2 && is_fixed(graph, x);
}

// Whether a DequantizeLinear has a scale and a zero point for each sample.
bool is_by_sample(Rewriter& graph, const Node& node) {
  return node.attributes.integer("axis", 1) == 0 && graph.rank(node.input(1)) == 1 &&
         graph.same_shape(node.input(1), node.input(2));
}

}  // namespace

RewriteRule make_integer_product() {
  return integer_product("MatMulInteger", any().rank(2)).rewrite([](Rewriter& graph, Match& m) {
    Node layer = with_integer_operands(graph, m.root(), "IntegerLinear");
    layer.attributes["transposed"] = int64_t{1};
    return graph.emit(layer, 1).front();
  });
}

// Both operands are known only when the model runs, as in attention.
RewriteRule multiply_codes() {
  const Pattern second = dequantized("b").unless(any().where(is_fixed_matrix));
  return op("MatMul", {dequantized("a"), second}).rewrite([](Rewriter& graph, Match& m) {
    const Codes a = codes_of(graph, m["a"]);
    const Codes b = codes_of(graph, m["b"]);
    const ValueId sums =
        graph.emit("MatMulInteger",
                   {a.value, b.value, zero_point_of(graph, a.grid), zero_point_of(graph, b.grid)},
                   {{"must_fit", int64_t{1}}});
    return graph.emit("DequantizeLinear", {sums, graph.scalar(a.grid.scale * b.grid.scale)});
  });
}

RewriteRule make_integer_layer() {
  const Pattern bytes = any("weight").where([](Rewriter& graph, ValueId x) {
    return size_of(graph[x].dtype) == 1 && graph[x].constant.count() != 0;
  });
  const Pattern weight =
      op("DequantizeLinear", {bytes, "weight scale", "weight zero"}).where(is_fixed).as("w");
  const Pattern by_sample =
      op("DequantizeLinear", {any("codes").dtype(DType::kUInt8), "scale", present("zero")})
          .where(is_by_sample)
          .unless(dequantized());
  const Pattern product = op("MatMul", {dequantized("x"), weight.rank(2)}) |
                          op("Convolution", {dequantized("x") | by_sample, weight});
  return product.rewrite([](Rewriter& graph, Match& m) {
    Node layer = m.root();
    if (layer.op == "MatMul") {
      layer.op = "IntegerLinear";
      layer.attributes = {{"transposed", int64_t{1}}};
      layer.inputs.resize(Input::kCount, kNoValue);
    }
    if (!has_scale_along(graph, m.node("w"), layer.attributes.contains("transposed") ? 1 : 0)) {
      return graph.report(kIntegerLayer, layer,
                          "its weight's scales are neither one nor one for each output");
    }
    const std::optional<Codes> x =
        m.has("x") ? std::optional(codes_of(graph, m["x"])) : std::nullopt;
    layer.inputs[Input::kImages] = x ? x->value : m["codes"];
    layer.inputs[Input::kScale] = x ? graph.scalar(x->grid.scale) : m["scale"];
    layer.inputs[Input::kZeroPoint] = x ? zero_point_of(graph, x->grid) : m["zero"];
    layer.inputs[Input::kWeight] = m["weight"];
    layer.inputs[Input::kWeightScale] = m["weight scale"];
    layer.inputs[Input::kWeightZeroPoint] = m["weight zero"];
    layer.inputs[Input::kBias] = bias_for(graph, layer, layer.inputs[Input::kBias]);
    return graph.emit(layer, 1).front();
  });
}

RewriteRule add_integer_bias() {
  const Pattern sum =
      open_integer_layer(absent(), any()) + any("bias").where(is_fixed).known_rank();
  return sum.rewrite([](Rewriter& graph, Match& m) {
    const Dims& shape = *graph[m["bias"]].shape;
    if (shape.empty() || std::ssize(shape) > graph.rank(m["layer"]) ||
        shape.back() != product(shape) || shape.back() != graph[m["layer"]].shape->back()) {
      return kNoValue;
    }
    Node layer = m.node("layer");
    layer.inputs[Input::kBias] = bias_for(graph, layer, m["bias"]);
    return graph.emit(layer, 1).front();
  });
}

RewriteRule requantize_layer() {
  return quantized(open_integer_layer(any(), scalar())).rewrite([](Rewriter& graph, Match& m) {
    Node layer = m.node("layer");
    layer.attributes["output_grid"] = as_attribute(output_grid(graph, m));
    return graph.emit(layer, 1).front();
  });
}

RewriteRule requantize_sums() {
  const Pattern floats =
      op("DequantizeLinear", {op("MatMulInteger").as("sums"), scalar("unit"), absent()});
  return quantized(floats.once()).rewrite([](Rewriter& graph, Match& m) {
    return graph.emit("Requantize", {m["sums"]},
                      {{"unit", *graph.scalar_of(m["unit"])},
                       {"output_grid", as_attribute(output_grid(graph, m))}});
  });
}

}  // namespace samebits
