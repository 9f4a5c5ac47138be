// The table of lifts, and the means to write them that lift_formula.h declares.
#include "samebits/onnx/lift.h"

#include <set>

#include "samebits/nodes/onnx_dtype.h"
#include "samebits/onnx/lift_formula.h"

namespace samebits {

namespace {

// Sum and Einsum, among others, become nodes for each input before the reader can count them.
constexpr size_t kMostLiftedInputs = 10'000;

// It has no row, since import_bodies.cpp reads it as a Loop.
constexpr const char* kScan = "Scan";

const std::map<std::string_view, lifts::Lift>& lifts_by_name() {
  static const auto table = [] {
    std::map<std::string_view, lifts::Lift> by_name;
    for (const auto rows : {lifts::standard_lifts, lifts::signal_lifts, lifts::optimized_lifts,
                            lifts::quantized_lifts}) {
      for (const lifts::Lift& row : rows()) {
        by_name.emplace(row.op, row);
      }
    }
    return by_name;
  }();
  return table;
}

// Drops the attributes that the operator does not read; later opsets have some that 21 lacks.
Node with_known_attributes(Node node) {
  const std::string known = concat(' ', operator_of(node).attributes, ' ');
  std::erase_if(node.attributes, [&](const auto& entry) {
    return known.find(' ' + entry.first + ' ') == std::string::npos;
  });
  return node;
}

std::vector<ValueId> ids_of(const lifts::Exprs& values) {
  std::vector<ValueId> ids(values.size());
  std::transform(values.begin(), values.end(), ids.begin(), std::mem_fn(&lifts::Expr::id));
  return ids;
}

ValueId id_of(GraphBuilder& graph, const lifts::Operand& operand) {
  const auto convert = [&]<typename T>(const T& value) {
    if constexpr (std::is_same_v<T, lifts::Expr>) {
      return value.id;
    } else if constexpr (std::is_same_v<T, int64_t>) {
      return graph.constant(Tensor::filled(DType::kInt64, {}, value));
    } else if constexpr (std::is_same_v<T, Tensor>) {
      return graph.constant(value);
    } else {
      return graph.constant(Tensor::of(value));
    }
  };
  return std::visit(convert, operand);
}

}  // namespace

namespace lifts {

Expr emit(std::string op, const Operands& inputs, Attributes attributes) {
  const auto is_expr = [](const Operand& input) { return std::holds_alternative<Expr>(input); };
  GraphBuilder& graph = *std::get<Expr>(*std::find_if(inputs.begin(), inputs.end(), is_expr)).graph;
  std::vector<ValueId> ids;
  for (const Operand& input : inputs) {
    ids.push_back(id_of(graph, input));
  }
  return {&graph, graph.emit(std::move(op), std::move(ids), std::move(attributes))};
}

Exprs exprs_of(GraphBuilder& graph, const std::vector<ValueId>& ids) {
  Exprs values;
  for (const ValueId id : ids) {
    values.push_back({&graph, id});
  }
  return values;
}

Expr clamped(Expr x, float low, float high) { return emit("Min", {emit("Max", {x, low}), high}); }

Expr filled(Expr shape, const Tensor& value) {
  return emit("ConstantOfShape", {shape}, {{"value", value}});
}

Expr sliced(Expr x, int64_t first, int64_t end, int64_t axis) {
  return emit("Slice", {x, Ints{first}, Ints{end}, Ints{axis}});
}

Expr backwards(Expr x) {
  const Expr back{x.graph, x.graph->integers({-1})};
  const Expr reversed = emit("Slice", {x, back, Ints{INT64_MIN}, Ints{0}, back});
  return reshape_to(reversed, {emit("Shape", {x})});  // which keeps its sizes known
}

Expr size_of_axis(Expr x, int64_t axis) {
  return emit("Shape", {x}, {{"start", axis}, {"end", axis == -1 ? INT64_MAX : axis + 1}});
}

Expr positions_up_to(Expr size) { return emit("Range", {0, emit("Squeeze", {size}), 1}); }

Expr reshape_to(Expr x, const Operands& lists) {
  return emit("Reshape", {x, join_lists(lists)}, {{"allowzero", 1}});
}

Expr Source::constant(const Operand& value) const { return {graph, id_of(*graph, value)}; }

Expr Source::emit_like(std::string other, const Exprs& arguments) const {
  const Node node{std::move(other), name, ids_of(arguments), {}, attributes};
  return {graph, graph->emit(with_known_attributes(node), 1).front()};
}

Exprs Source::lift_as(std::string other, const Exprs& arguments, Attributes settings,
                      size_t results, int64_t in_opset) const {
  const Node node{std::move(other), name, ids_of(arguments), {}, std::move(settings)};
  return exprs_of(*graph, lift(*graph, {node, in_opset, results}));
}

}  // namespace lifts

ValueId cast_to(GraphBuilder& graph, ValueId value, DType dtype) {
  return graph[value].dtype == dtype ? value
                                     : graph.emit("Cast", {value}, {{"to", onnx_code(dtype)}});
}

bool is_supported_operator(std::string_view op) {
  const Operator* found = find_operator(op);
  return op == kScan || lifts_by_name().contains(op) || (found != nullptr && !found->fused);
}

std::vector<std::string> supported_operators() {
  std::set<std::string> names{kScan};
  for (const auto& [name, row] : lifts_by_name()) {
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
  lifts::upgrade_old_form(graph, node);
  const auto found = lifts_by_name().find(node.op);
  if (found == lifts_by_name().end()) {
    return graph.emit(with_known_attributes(node), node.output_count);
  }
  lifts::Source source{node, &graph, lifts::exprs_of(graph, node.inputs)};
  source.operands.push_back({&graph, kNoValue});
  source.require(node.inputs.size() <= kMostLiftedInputs, "there are ", node.inputs.size(),
                 " inputs; at most ", kMostLiftedInputs, " are allowed");
  for (size_t index = 0; index < found->second.required_inputs; ++index) {
    source.require(node.input(index) != kNoValue, "its input ", index, " is missing");
  }
  const lifts::Exprs results =
      std::visit([&](auto write) { return lifts::Exprs{write(source)}; }, found->second.write);
  source.require(results.size() >= node.output_count, "the model uses ", node.output_count,
                 " outputs, and samebits gives ", results.size());
  return ids_of(results);
}

}  // namespace samebits
