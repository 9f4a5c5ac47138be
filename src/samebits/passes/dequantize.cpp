// Brings quantize and dequantize nodes to where the integer rules look for them: activations
// become uint8, and what merely moves elements moves the codes.
#include "samebits/nodes/codes.h"
#include "samebits/nodes/kinds.h"
#include "samebits/passes/operands.h"

namespace samebits {

namespace {

// Emits a node that only moves elements, with `codes` as its first input. Constants move at once.
ValueId move(Rewriter& graph, Node node, ValueId codes) {
  node.inputs[0] = codes;
  return graph.are_fixed(node.inputs) && node.op != "Pad" && node.op != "Resize"
             ? graph.compute(node.op, node.inputs, node.attributes)
             : graph.emit(node, 1).front();
}

// Any node whose result holds only elements of `source`, or zeros.
Pattern moved(const Pattern& source) {
  return op([](const Node&) { return true; }, {source}).where(only_moves_elements);
}

// A constant with the same bytes as the captured one.
Pattern copy_of(const char* name) {
  return constant().where([=](Rewriter& graph, ValueId x, Match& m) {
    return graph[x].constant.same_bytes(graph[m[name]].constant);
  });
}

}  // namespace

RewriteRule cancel_flips() {
  const Pattern twice = op("FlipSigns", {op("FlipSigns", {"codes"})});
  return twice.rewrite([](Rewriter&, Match& m) { return m["codes"]; });
}

RewriteRule quantize_to_unsigned() {
  const Pattern quantize = op("QuantizeLinear", {"x", "scale", "zero"}).dtype(DType::kInt8);
  return quantize.where(has_one_scale).rewrite([](Rewriter& graph, Match& m) {
    const ValueId zero =
        m["zero"] != kNoValue ? m["zero"] : graph.constant(Tensor::zeros(DType::kInt8, {}));
    return flipped(graph, graph.emit("QuantizeLinear", {m["x"], m["scale"], flipped(graph, zero)}));
  });
}

RewriteRule quantize_before_moving() {
  const auto is_view = [](const Node& node) { return operator_of(node).is_view(); };
  const Pattern mover = (op("Transpose", {"x"}) | op(is_view, {"x"})).once().as("mover");
  return op("QuantizeLinear", {mover}).where(has_one_scale).rewrite([](Rewriter& graph, Match& m) {
    Node quantize = m.root();
    quantize.inputs[0] = m["x"];
    return move(graph, m.node("mover"), graph.emit(quantize, 1).front());
  });
}

RewriteRule join_equal_codes() {
  return op("Concat", {dequantized()}).rewrite([](Rewriter& graph, Match& m) {
    Node joined = m.root();
    const CodeGrid grid = codes_of(graph, joined.input(0)).grid;
    for (ValueId& input : joined.inputs) {
      if (!is_dequantized(graph, input)) {
        return kNoValue;
      }
      const Codes codes = codes_of(graph, input);
      if (codes.grid.scale != grid.scale || codes.grid.zero_point != grid.zero_point) {
        return kNoValue;
      }
      input = codes.value;
    }
    return graph.emit("DequantizeLinear", {graph.emit(joined, 1).front(), graph.scalar(grid.scale),
                                           zero_point_of(graph, grid)});
  });
}

// A depthwise filter reads one channel, so that channel's scale can be the filter's.
RewriteRule move_channel_scales_to_filters() {
  const Pattern codes = op("QuantizeLinear", {"x", constant("scales"), constant("zeros")});
  const Pattern input =
      op("DequantizeLinear", {codes.as("codes"), copy_of("scales"), copy_of("zeros")});
  const Pattern filters = op("DequantizeLinear", {"weight", "weight scales"}).where(is_fixed);
  const Pattern conv = op("Conv", {input.as("input"), filters.as("filters")});
  return conv.rewrite([](Rewriter& graph, Match& m) {
    const Shape& shape = graph[m["weight"]].constant.shape();
    const Tensor& zeros = graph[m["zeros"]].constant;
    if (!has_scale_along(graph, m.node("filters"), 0) || has_one_scale(graph, m.node("input")) ||
        !has_scale_along(graph, m.node("input"), 1) ||
        !has_scale_along(graph, m.node("codes"), 1) ||
        graph[m["scales"]].constant.count() != shape[0] || shape[1] != 1 ||
        size_of(zeros.dtype()) != 1 ||
        std::count(zeros.data(), zeros.data() + zeros.count(), *zeros.data()) != zeros.count()) {
      return kNoValue;
    }
    const ValueId scales = m.node("input").input(1);
    Ints by_channel(shape.rank() - 1, 1);
    by_channel[0] = -1;
    const ValueId scaled =
        graph.emit("Div", {m["x"], graph.compute("Reshape", {scales, graph.integers(by_channel)})});
    const ValueId one = graph.scalar(1);
    const ValueId zero = graph.constant(Tensor::copy_of(zeros.dtype(), {}, zeros.data()));
    Node weights = m.node("filters");
    weights.inputs[1] = graph.compute("Mul", {scales, m["weight scales"]});
    weights.attributes["axis"] = int64_t{0};
    Node layer = m.root();
    layer.inputs[0] = graph.emit("DequantizeLinear",
                                 {graph.emit("QuantizeLinear", {scaled, one, zero}), one, zero});
    layer.inputs[1] = graph.emit(weights, 1).front();
    return graph.emit(layer, 1).front();
  });
}

RewriteRule read_shape_of_codes() {
  const Pattern shape = op("Shape", {op("DequantizeLinear|FlipSigns", {"codes"})});
  return shape.rewrite([](Rewriter& graph, Match& m) {
    return graph.emit("Shape", {m["codes"]}, m.root().attributes);
  });
}

// Not for Pad, whose zeros would be flipped too.
RewriteRule move_before_flipping() {
  return moved(op("FlipSigns", {"codes"})).unless(op("Pad")).rewrite([](Rewriter& graph, Match& m) {
    return flipped(graph, move(graph, m.root(), m["codes"]));
  });
}

RewriteRule move_codes() {
  return moved(dequantized("x")).rewrite([](Rewriter& graph, Match& m) {
    const Codes codes = codes_of(graph, m["x"]);
    const ValueId zero = zero_point_of(graph, codes.grid);
    Node mover = m.root();
    if (mover.op == "Pad") {
      mover.inputs.resize(std::max<size_t>(mover.inputs.size(), 3), kNoValue);
      mover.inputs[2] = zero;
    }
    const Node& source = m.node("x");
    const ValueId result = move(graph, mover, codes.value);
    return graph.emit({source.op, source.name, {result, source.input(1), zero}, {}, {}}, 1).front();
  });
}

// A transpose can also move the codes that move_codes leaves, such as those with a list of scales.
RewriteRule transpose_codes() {
  const Pattern source = op("DequantizeLinear", {"codes", "scales"}).as("x");
  return op("Transpose", {source}).rewrite([](Rewriter& graph, Match& m) {
    Node dequantize = m.node("x");
    if (!has_one_scale(graph, dequantize)) {
      const int rank = graph.rank(m["x"]);
      if (rank < 0 || graph.rank(m["scales"]) != 1 ||
          dequantize.attributes.integer("block_size", 0) != 0) {
        return kNoValue;
      }
      const int64_t axis = normalize_axis(dequantize.attributes.integer("axis", 1), rank);
      const Shape order = transpose_order(m.root(), rank);
      dequantize.attributes["axis"] = std::find(order.begin(), order.end(), axis) - order.begin();
    }
    dequantize.inputs[0] = move(graph, m.root(), m["codes"]);
    return graph.emit(dequantize, 1).front();
  });
}

}  // namespace samebits
