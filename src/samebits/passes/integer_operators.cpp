// Arithmetic, pools and activations between dequantize and quantize nodes, as operators on codes.
#include <numeric>

#include "samebits/nodes/codes.h"
#include "samebits/nodes/convolution.h"
#include "samebits/ops/quantize.h"
#include "samebits/passes/operands.h"
#include "samebits/passes/rules.h"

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
      if (graph_.rank(x) < 0 || product(*graph_[x].shape) != 1) {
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

  ValueId every_code(ValueId dequantized) {
    const std::optional<Codes> codes =
        source_ == kNoValue ? codes_of(graph_, dequantized) : std::nullopt;
    if (!codes) {
      return kNoValue;
    }
    source_ = codes->value;
    std::vector<float> values;
    for (int code = 0; code < kCodes; ++code) {
      values.push_back(static_cast<float>(code - codes->grid.zero_point) * codes->grid.scale);
    }
    return graph_.constant(Tensor::of(values));
  }

  Rewriter& graph_;
  ValueId source_ = kNoValue;
  std::map<ValueId, ValueId> values_;
};

std::optional<ValueId> make_table(Rewriter& graph, const QuantizedResult& result) {
  TableMaker maker(graph);
  const ValueId values = maker.values_of(result.floats);
  const ValueId source = maker.source();
  if (values == kNoValue || source == kNoValue || graph.rank(source) < 0 ||
      graph.rank(source) != graph.rank(result.floats)) {
    return std::nullopt;
  }
  Tensor table(DType::kUInt8, {kCodes});
  requantize(graph.context().kernels, graph[values].constant.data<float>(), kCodes,
             result.grid.multiplier(1), result.grid.range(), table.data<uint8_t>());
  std::array<uint8_t, kCodes> identity{};
  std::iota(identity.begin(), identity.end(), 0);
  return std::equal(identity.begin(), identity.end(), table.data<uint8_t>())
             ? source
             : graph.emit("Lookup", {source, graph.constant(table)});
}

std::optional<ValueId> combine(Rewriter& graph, const Node& node, const CodeGrid& grid) {
  const std::optional<Codes> a = codes_of(graph, node.input(0));
  const std::optional<Codes> b = a ? codes_of(graph, node.input(1)) : std::nullopt;
  if (!b) {
    return std::nullopt;
  }
  return graph.emit("Quantized" + node.op, {a->value, b->value},
                    {{"a_grid", as_attribute(a->grid)},
                     {"b_grid", as_attribute(b->grid)},
                     {"output_grid", as_attribute(grid)}});
}

// Each part gets the result's grid by a table, which is dropped where it changes nothing.
std::optional<ValueId> concatenate(Rewriter& graph, Node node, const CodeGrid& grid) {
  for (ValueId& part : node.inputs) {
    const std::optional<ValueId> codes =
        codes_of(graph, part) ? make_table(graph, {nullptr, part, grid}) : std::nullopt;
    part = codes ? *codes
                 : graph.emit("Requantize", {part},
                              {{"unit", 1.0F}, {"output_grid", as_attribute(grid)}});
  }
  return graph.emit(node, 1).front();
}

std::optional<ValueId> average(Rewriter& graph, Node node, const CodeGrid& grid) {
  const std::optional<Codes> codes = codes_of(graph, node.input(0));
  if (!codes) {
    return std::nullopt;
  }
  if (node.op == "Resize") {
    // It blends the codes less their zero point, so that equal scales need no multiplication.

    node.inputs[0] = graph.emit("DequantizeLinear",
                                {codes->value, graph.scalar(1), zero_point_of(graph, codes->grid)});
    node.attributes["extrapolation_value"] =
        node.attributes.real("extrapolation_value", 0) / codes->grid.scale;
    return graph.emit("Requantize", graph.emit(node, 1),
                      {{"unit", codes->grid.scale}, {"output_grid", as_attribute(grid)}});
  }
  node.inputs[0] = codes->value;
  node.attributes["input_grid"] = as_attribute(codes->grid);
  node.attributes["output_grid"] = as_attribute(grid);
  return graph.emit(node, 1).front();
}

}  // namespace

std::optional<ValueId> make_integer_operator(Rewriter& graph, const Node& node) {
  const std::optional<QuantizedResult> result = quantized_result(graph, node);
  if (!result) {
    return std::nullopt;
  }
  const Node* producer = result->producer;
  const std::string_view op = producer != nullptr ? producer->op : std::string_view();
  if (producer != nullptr) {
    graph.set_node_name(producer->name);
  }
  if (const std::optional<ValueId> codes =
          op == "Add" || op == "Mul" ? combine(graph, *producer, result->grid) : std::nullopt) {
    return codes;
  }
  if (op == "Concat" &&
      std::any_of(producer->inputs.begin(), producer->inputs.end(),
                  [&](ValueId part) { return codes_of(graph, part).has_value(); })) {
    return concatenate(graph, *producer, result->grid);
  }
  if (producer != nullptr && operator_of(*producer).averages_codes) {
    return average(graph, *producer, result->grid);
  }
  return make_table(graph, *result);
}

}  // namespace samebits
