// Keeps images channels-last from one convolution to the next.
//
// A convolution or a pool becomes its channels-last form between two transposes. The second
// transpose then sinks past each node that does not mind the order of the axes, until it meets a
// transpose that undoes it.
#include "samebits/nodes/convolution.h"
#include "samebits/passes/operands.h"

namespace samebits {

namespace {

// Marks the transposes that these rules made; a model's own stay where they are.
constexpr const char* kSinks = "restores_channels";

Ints list_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

ValueId to_first(Rewriter& graph, ValueId x) {
  return graph.emit("Transpose", {x},
                    {{"perm", list_of(channels_first_order(graph.rank(x)))}, {kSinks, int64_t{1}}});
}

// The channels-last value that x is a transpose of, or else kNoValue.
ValueId source_of(Rewriter& graph, ValueId x) {
  const Node* transpose = graph.producer(x, "Transpose");
  return transpose != nullptr && transpose->attributes.contains(kSinks) ? transpose->input(0)
                                                                        : kNoValue;
}

// x with its channels last. It may have fewer axes than `rank`, as an operand that broadcasts.
ValueId to_last(Rewriter& graph, ValueId x, int rank) {
  if (const ValueId source = source_of(graph, x); source != kNoValue && graph.rank(x) == rank) {
    return source;
  }
  if (graph.rank(x) < rank && has_one_element(graph, x)) {
    return x;
  }
  for (int axes = graph.rank(x); axes < rank; ++axes) {
    x = graph.emit("Unsqueeze", {x, graph.integers({0})});
  }
  return graph.emit("Transpose", {x}, {{"perm", list_of(channels_last_order(rank))}});
}

// Emits the node with its first `images` inputs channels-last, and restores the order after it.
ValueId emit_last(Rewriter& graph, Node node, size_t images) {
  const int rank = graph.rank(node.outputs[0]);
  for (size_t index = 0; index < images; ++index) {
    node.inputs[index] = to_last(graph, node.inputs[index], rank);
  }
  return to_first(graph, graph.emit(std::move(node), 1).front());
}

// Whether one of the node's first `images` inputs has just been made channels-first.
bool is_worth_sinking(Rewriter& graph, const Node& node, size_t images) {
  const int rank = graph.rank(node.outputs[0]);
  return rank >= 0 &&
         std::any_of(
             node.inputs.begin(), node.inputs.begin() + static_cast<int64_t>(images),
             [&](ValueId x) { return source_of(graph, x) != kNoValue && graph.rank(x) == rank; });
}

// Where these axes stand once the channels are last. No list means all of them.
Ints moved_axes(const Ints& axes, int rank) {
  const Shape places = channels_first_order(rank);
  Ints moved;
  for (const int64_t axis : axes) {
    moved.push_back(places[normalize_axis(axis, rank)]);
  }
  return axes.empty() ? list_of(places) : moved;
}

// For an operator whose input number 3 lists its axes.
ValueId sink_with_axes_input(Rewriter& graph, Node node) {
  constexpr size_t kAxes = 3;
  node.inputs.resize(std::max(node.inputs.size(), kAxes + 1), kNoValue);
  Ints axes;
  if (node.inputs[kAxes] != kNoValue) {
    const Tensor& given = graph[node.inputs[kAxes]].constant;
    for (int64_t i = 0; i < given.count(); ++i) {
      axes.push_back(given.integer_at(i));
    }
  }
  if (axes.empty() && (node.op == "Slice" || node.inputs[kAxes] != kNoValue)) {
    return kNoValue;
  }
  node.inputs[kAxes] = graph.integers(moved_axes(axes, graph.rank(node.input(0))));
  return emit_last(graph, node, 1);
}

}  // namespace

RewriteRule move_channels_last() {
  const auto is_first_pool = [](const Node& node) {
    return is_pool(node) && !node.attributes.contains("channels_last");
  };
  const Pattern fixed = absent() | any().where(is_fixed);
  const Pattern layer = op(is_first_pool) | integer_product("ConvInteger", any()) |
                        op("Conv|ConvTranspose", {any(), fixed, fixed});
  return layer.known_rank().rewrite([](Rewriter& graph, Match& m) {
    Node node = m.root();
    if (is_pool(node)) {
      node.attributes["channels_last"] = int64_t{1};
    } else if (node.op == "ConvInteger") {
      node = with_integer_operands(graph, node, "Convolution");
    } else {
      if (std::exchange(node.op, "Convolution") == "ConvTranspose") {
        node.attributes["transposed"] = int64_t{1};
      }
      node.inputs.resize(ConvolutionInput::kCount, kNoValue);
    }
    return emit_last(graph, node, 1);
  });
}

RewriteRule sink_channels_first() {
  return [](Rewriter& graph, const Node& node) {
    const bool takes_all = operator_of(node).is_elementwise || node.op == "Concat";
    const size_t images = takes_all ? node.inputs.size() : std::min<size_t>(node.inputs.size(), 1);
    if (!is_worth_sinking(graph, node, images)) {
      return kNoValue;
    }
    const int rank = graph.rank(node.outputs[0]);
    Node moved = node;
    if (node.op == "Concat") {
      moved.attributes["axis"] = moved_axes({node.attributes.integer("axis")}, rank)[0];
    } else if (node.op == "Resize") {
      const Ints* axes = node.attributes.find_as<Ints>("axes");
      moved.attributes["axes"] = moved_axes(axes != nullptr ? *axes : Ints{}, rank);
    } else if (node.op == "Pad" || node.op == "Slice") {
      return sink_with_axes_input(graph, node);
    } else if (!takes_all && !has_one_scale(graph, node)) {
      return kNoValue;
    }
    return emit_last(graph, moved, images);
  };
}

// A sample's scale does not depend on the order of its elements.
RewriteRule sink_through_sample_scales() {
  const auto sinks = [](const Node& node) { return node.attributes.contains(kSinks); };
  const Pattern codes = op("QuantizeSamples", {op(sinks, {"x"})}).as("codes");
  return op("DequantizeLinear", {codes, any(), present()}).rewrite([](Rewriter& graph, Match& m) {
    Node quantize = m.node("codes");
    Node dequantize = m.root();
    if (quantize.outputs != dequantize.inputs || dequantize.attributes.integer("axis", 1) != 0 ||
        dequantize.attributes.integer("block_size", 0) != 0) {
      return kNoValue;
    }
    quantize.inputs = {m["x"]};
    dequantize.inputs = graph.emit(quantize, quantize.outputs.size());
    return to_first(graph, graph.emit(dequantize, 1).front());
  });
}

}  // namespace samebits
