// Arithmetic, pools and activations between dequantize and quantize nodes, as operators on codes.
#include <numeric>

#include "samebits/nodes/codes.h"
#include "samebits/nodes/convolution.h"
#include "samebits/ops/quantize.h"
#include "samebits/passes/operands.h"

namespace samebits {

namespace {

constexpr int kCodes = UINT8_MAX + 1;
constexpr int kDeepestActivation = 16;

// Evaluates element-wise nodes on every code of the one quantized tensor that they depend on.
class TableMaker {
 public:
  explicit TableMaker(Rewriter& graph) : graph_(graph) {}

  // A constant with x's value for each code, or kNoValue if x is no function of one code.
  ValueId values_of(ValueId x, int depth = 0) {
    if (const auto known = values_.find(x); known != values_.end()) {
      return known->second;
    }
    return values_[x] = evaluate(x, depth);
  }

  ValueId source() const { return source_; }

 private:
  ValueId evaluate(ValueId x, int depth) {
    const Node* node = graph_.producer(x);
    if (is_fixed(graph_, x)) {
      if (!has_one_element(graph_, x)) {
        return kNoValue;
      }
      const ValueId value =
          graph_[x].constant ? x : graph_.compute(node->op, node->inputs, node->attributes);
      return graph_.constant(graph_[value].constant.reshaped({}));
    }
    if (node != nullptr && node->op == "DequantizeLinear") {
      return every_code(x);
    }
    if (node == nullptr || !operator_of(*node).is_elementwise || depth == kDeepestActivation) {
      return kNoValue;
    }
    std::vector<ValueId> inputs;
    for (const ValueId input : node->inputs) {
      if (inputs.emplace_back(values_of(input, depth + 1)) == kNoValue) {
        return kNoValue;
      }
    }
    // Integer division could fail for a code that never occurs.
    const bool may_fail = is_integer(graph_[x].dtype) && node->op != "Cast";
    return may_fail ? kNoValue : graph_.compute(node->op, inputs, node->attributes);
  }

  ValueId every_code(ValueId x) {
    if (source_ != kNoValue || !is_dequantized(graph_, x)) {
      return kNoValue;
    }
    const Codes codes = codes_of(graph_, x);
    source_ = codes.value;
    std::vector<float> values;
    for (int code = 0; code < kCodes; ++code) {
      values.push_back(static_cast<float>(code - codes.grid.zero_point) * codes.grid.scale);
    }
    return graph_.constant(Tensor::of(values));
  }

  Rewriter& graph_;
  ValueId source_ = kNoValue;
  std::map<ValueId, ValueId> values_;
};

// The codes of `floats` on `grid`, by a table. kNoValue if `floats` is no function of one code.
ValueId make_table(Rewriter& graph, ValueId floats, const CodeGrid& grid) {
  TableMaker maker(graph);
  const ValueId values = maker.values_of(floats);
  const ValueId source = maker.source();
  if (values == kNoValue || source == kNoValue || graph.rank(source) < 0 ||
      graph.rank(source) != graph.rank(floats)) {
    return kNoValue;
  }
  Tensor table(DType::kUInt8, {kCodes});
  requantize(graph.context().kernels, graph[values].constant.data<float>(), kCodes,
             grid.multiplier(1), grid.range(), table.data<uint8_t>());
  std::array<uint8_t, kCodes> identity{};
  std::iota(identity.begin(), identity.end(), 0);
  return std::equal(identity.begin(), identity.end(), table.data<uint8_t>())
             ? source
             : graph.emit("Lookup", {source, graph.constant(table)});
}

// A rule for quantized(floats). What it emits is named after the node that it replaces.
RewriteRule on_codes(const Pattern& floats,
                     ValueId (*replace)(Rewriter&, Match&, const CodeGrid&)) {
  return quantized(floats.as("floats")).rewrite([=](Rewriter& graph, Match& m) {
    if (graph.is_used_once(m["floats"]) && graph.producer(m["floats"]) != nullptr) {
      graph.set_node_name(m.node("floats").name);
    }
    return replace(graph, m, output_grid(graph, m));
  });
}

}  // namespace

RewriteRule combine_codes() {
  const Pattern floats = op("Add|Mul", {dequantized("a"), dequantized("b")}).once();
  return on_codes(floats, [](Rewriter& graph, Match& m, const CodeGrid& grid) {
    const Codes a = codes_of(graph, m["a"]);
    const Codes b = codes_of(graph, m["b"]);
    return graph.emit("Quantized" + m.node("floats").op, {a.value, b.value},
                      {{"a_grid", as_attribute(a.grid)},
                       {"b_grid", as_attribute(b.grid)},
                       {"output_grid", as_attribute(grid)}});
  });
}

// Each part gets the result's grid by a table, which is dropped where it changes nothing.
RewriteRule concatenate_codes() {
  const Pattern floats = op("Concat").once().where([](Rewriter& graph, const Node& node) {
    return std::any_of(node.inputs.begin(), node.inputs.end(),
                       [&](ValueId part) { return is_dequantized(graph, part); });
  });
  return on_codes(floats, [](Rewriter& graph, Match& m, const CodeGrid& grid) {
    Node node = m.node("floats");
    for (ValueId& part : node.inputs) {
      const ValueId codes = is_dequantized(graph, part) ? make_table(graph, part, grid) : kNoValue;
      part = codes != kNoValue ? codes
                               : graph.emit("Requantize", {part},
                                            {{"unit", 1.0F}, {"output_grid", as_attribute(grid)}});
    }
    return graph.emit(node, 1).front();
  });
}

RewriteRule average_codes() {
  const auto averages = [](const Node& node) { return operator_of(node).averages_codes; };
  const Pattern floats = op(averages, {dequantized("x")}).once();
  return on_codes(floats, [](Rewriter& graph, Match& m, const CodeGrid& grid) {
    const Codes x = codes_of(graph, m["x"]);
    Node node = m.node("floats");
    if (node.op == "Resize") {
      // Resize blends the codes less their zero point, so equal scales need no multiplication.
      node.inputs[0] =
          graph.emit("DequantizeLinear", {x.value, graph.scalar(1), zero_point_of(graph, x.grid)});
      node.attributes["extrapolation_value"] =
          node.attributes.real("extrapolation_value", 0) / x.grid.scale;
      return graph.emit("Requantize", graph.emit(node, 1),
                        {{"unit", x.grid.scale}, {"output_grid", as_attribute(grid)}});
    }
    node.inputs[0] = x.value;
    node.attributes["input_grid"] = as_attribute(x.grid);
    node.attributes["output_grid"] = as_attribute(grid);
    return graph.emit(node, 1).front();
  });
}

RewriteRule look_codes_up() {
  return on_codes(any(), [](Rewriter& graph, Match& m, const CodeGrid& grid) {
    return make_table(graph, m["floats"], grid);
  });
}

}  // namespace samebits
