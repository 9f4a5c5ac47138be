// From onnx::Model to Graph: resolves names, inlines functions and lifts each operator.
#include <queue>
#include <set>
#include <unordered_map>

#include "samebits/base/limits.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/random.h"
#include "samebits/nodes/tiled.h"
#include "samebits/onnx/functions.h"
#include "samebits/onnx/graph_budget.h"
#include "samebits/onnx/import_bodies.h"
#include "samebits/onnx/lift.h"
#include "samebits/onnx/onnx.h"
#include "samebits/onnx/sequences.h"
#include "samebits/onnx/stored_weights.h"
#include "samebits/onnx/widen.h"

namespace samebits {

namespace {

// Names are global in a graph, so there is one scope for it and one for each function call.
struct Scope {
  std::unordered_map<std::string, ValueId> values;
  int64_t opset = 0;
  Attributes arguments;
  std::string name_prefix;
  int depth = 0;

  void define(const std::string& name, ValueId value) {
    if (!values.emplace(name, value).second) {
      throw ValueError("the value '", name, "' is defined twice");
    }
  }

  ValueId find(const std::string& name) const {
    const auto found = values.find(name);
    if (found == values.end()) {
      throw ValueError("the value '", name, "' is used but never defined");
    }
    return found->second;
  }
};

int64_t checked_opset(const onnx::Opsets& opsets) {
  const auto standard = opsets.find("");
  const int64_t version = standard == opsets.end() ? onnx::kWrittenOpset : standard->second;
  if (version < onnx::kOldestOpset || version > onnx::kNewestOpset) {
    throw ValueError("it uses opset ", version, "; samebits reads ", onnx::kOldestOpset, " to ",
                     onnx::kNewestOpset, ", and onnx.version_converter converts between them");
  }
  return version;
}

// The file's order where that is valid; some tools write nodes before their inputs.
std::vector<const onnx::Node*> in_running_order(const std::vector<onnx::Node>& nodes) {
  std::unordered_map<std::string_view, size_t> producers;
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (const std::string& output : nodes[index].outputs) {
      producers.emplace(output, index);
    }
  }
  producers.erase("");
  std::vector<std::vector<size_t>> consumers(nodes.size());
  std::vector<int> waiting(nodes.size());
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (const std::string& input : names_read_by(nodes[index])) {
      if (const auto producer = producers.find(input); producer != producers.end()) {
        consumers[producer->second].push_back(index);
        ++waiting[index];
      }
    }
    if (waiting[index] == 0) {
      ready.push(index);
    }
  }
  std::vector<const onnx::Node*> order;
  while (!ready.empty()) {
    const size_t index = ready.top();
    ready.pop();
    order.push_back(&nodes[index]);
    for (const size_t consumer : consumers[index]) {
      if (--waiting[consumer] == 0) {
        ready.push(consumer);
      }
    }
  }
  if (order.size() != nodes.size()) {
    throw ValueError("its nodes form a cycle");
  }
  return order;
}

// The names that something reads.
std::set<std::string> used_names(const std::vector<onnx::Node>& nodes,
                                 const std::vector<std::string>& outputs) {
  std::set<std::string> used(outputs.begin(), outputs.end());
  for (const onnx::Node& node : nodes) {
    const std::vector<std::string> read = names_read_by(node);
    used.insert(read.begin(), read.end());
  }
  used.erase("");
  return used;
}

std::string full_name(const onnx::Node& node) {
  return node.domain.empty() ? node.op : node.domain + '.' + node.op;
}

// What the readers of a model's graph and of its subgraphs share.
struct Reading {
  const StandInReader& stand_ins;
  const onnx::Opsets& opsets;
  std::map<std::array<std::string, 3>, const onnx::Function*> functions = {};
  // For each of those, the function of samebits that has the same body, or null.
  std::map<const onnx::Function*, const onnx::OperatorFunction*> own_functions = {};
  Widener widener{!stand_ins};
  onnx::GraphBudget budget = {};
};

class Importer {
 public:
  Importer(const onnx::Model& model, Graph& graph, Reading& reading)
      : model_(model), graph_(graph), builder_(graph), reading_(reading) {}

  void import() {
    for (const onnx::Function& function : model_.functions) {
      reading_.functions[{function.domain, function.name, function.overload}] = &function;
      reading_.own_functions[&function] = onnx::operator_function_like(function);
    }
    Scope scope;
    scope.opset = checked_opset(model_.opsets);
    if (!reading_.stand_ins) {
      check_operators();
    }
    if (!model_.unsupported_tensors.empty()) {
      throw ValueError(model_.unsupported_tensors.front());
    }
    add_initializers(scope);

    for (const onnx::Port& input : model_.inputs) {
      // A weight that is also listed as an input is still a weight.
      if (!scope.values.contains(input.name) || !is_initializer(scope.find(input.name))) {
        add_input(input, scope);
      }
    }
    if (model_.outputs.empty()) {
      throw ValueError("it has no outputs");
    }
    const std::vector<ValueId> results = add_graph(scope);
    builder_.set_node_name("");
    for (size_t index = 0; index < results.size(); ++index) {
      const onnx::Port& output = model_.outputs[index];
      graph_.outputs.push_back(
          {output.name, reading_.widener.output(builder_, results[index], output.element_type),
           output.shape});
    }
    check_nibbles();
    graph_.metadata = model_.metadata;
  }

 private:
  void add_initializers(Scope& scope) {
    for (const auto& [name, tensor] : model_.initializers) {
      reading_.budget.spend(sizeof(Value) + name.size());
      scope.define(name, add_initializer(name, tensor));
    }
  }

  // Returns the outputs.
  std::vector<ValueId> add_graph(Scope& scope) {
    std::vector<std::string> names;
    for (const onnx::Port& output : model_.outputs) {
      names.push_back(output.name);
    }
    add_nodes(model_.nodes, names, scope);
    std::vector<ValueId> results;
    for (const std::string& name : names) {
      if (results.emplace_back(scope.find(name)) == kNoValue) {
        throw ValueError("the output '", name, "' is an input that was left out");
      }
      declare(results.back(), model_.outputs[results.size() - 1].element_type);
    }
    return results;
  }

  // Nothing is inferred of kept nodes. Where a dtype has to be known, the file's word is taken.
  void declare(ValueId value, int64_t element_type) {
    if (reading_.stand_ins && value != kNoValue && element_type != 0) {
      graph_.values[value].dtype = dtype_from_onnx(element_type);
    }
  }

  std::vector<ValueId> keep_node(const onnx::Node& written, Node node) {
    if (const std::optional<ValueId> output = reading_.stand_ins(builder_, node)) {
      return {*output};
    }
    if (!written.subgraphs.empty()) {
      throw ValueError(node.label(), " has a subgraph, which only If, Loop and Scan may have");
    }
    if (!written.domain.empty()) {
      const auto version = reading_.opsets.find(written.domain);
      node.attributes[onnx::kDomainVersion] =
          version != reading_.opsets.end() ? version->second : 1;
    }
    while (node.outputs.size() < std::max<size_t>(written.outputs.size(), 1)) {
      node.outputs.push_back(graph_.add_value({}));
    }
    return graph_.nodes.emplace_back(std::move(node)).outputs;
  }

  std::vector<ValueId> add_control_flow(const onnx::Node& written, const SourceNode& node,
                                        const Scope& scope) {
    const auto find = [&](const std::string& name) { return scope.find(name); };
    const auto add_subgraph = [&](const onnx::Model& subgraph, Graph& graph,
                                  const NamedValues& given) {
      if (scope.depth == kDeepestNesting) {
        throw ValueError("its functions and subgraphs are nested more than ", kDeepestNesting,
                         " deep");
      }
      reading_.budget.spend_on(scope.arguments);
      Scope inner{{given.begin(), given.end()},
                  scope.opset,
                  scope.arguments,
                  scope.name_prefix,
                  scope.depth + 1};
      Importer importer(subgraph, graph, reading_);
      importer.add_initializers(inner);
      std::vector<ValueId> results = importer.add_graph(inner);
      importer.check_nibbles();
      return results;
    };
    if (const auto body = written.subgraphs.find("body"); body != written.subgraphs.end()) {
      for (size_t index = 0; index < body->second->inputs.size(); ++index) {
        declare(node.input(index), body->second->inputs[index].element_type);
      }
    } else {
      declare(node.input(0), onnx_code(DType::kBool));
    }
    const OuterReader outer{find, add_subgraph};
    return node.op != "Scan"    ? import_control_flow(graph_, written, node, outer)
           : reading_.stand_ins ? keep_scan(graph_, written, node, outer)
                                : import_scan(graph_, written, node, outer);
  }

  std::vector<ValueId> add_node(const onnx::Node& written, SourceNode node, const Scope& scope) {
    if (!written.references.empty()) {
      reading_.budget.spend_on(node.attributes);
    }
    if (const onnx::Function* function = function_of(written)) {
      return call(*function, node, scope);
    }
    if (node.op == "If" || node.op == "Loop" || node.op == "Scan") {
      return add_control_flow(written, node, scope);
    }
    if (reading_.stand_ins) {
      return keep_node(written, node);
    }
    reading_.widener.adjust_cast(node);
    const size_t expected = graph_.nodes.size() + 1;
    std::vector<ValueId> results = lift(builder_, node);
    // An operator that is written out as many nodes was counted as one.
    const size_t further = std::max(graph_.nodes.size(), expected) - expected;
    reading_.budget.spend(further * (sizeof(Node) + sizeof(Value)));
    for (ValueId& result : results) {
      result = reading_.widener.result(builder_, node, result);
    }
    return results;
  }
  const onnx::Function* function_of(const onnx::Node& node) const {
    const auto found = reading_.functions.find({node.domain, node.op, node.overload});
    return found == reading_.functions.end() ? nullptr : found->second;
  }

  void check_operators() const {
    std::map<std::string, int> missing;
    std::set<const onnx::Function*> seen;
    std::vector<const std::vector<onnx::Node>*> bodies{&model_.nodes};
    for (size_t index = 0; index < bodies.size(); ++index) {
      for (const onnx::Node& node : *bodies[index]) {
        for (const auto& [attribute, subgraph] : node.subgraphs) {
          bodies.push_back(&subgraph->nodes);
        }
        const onnx::Function* function = function_of(node);
        if (function == nullptr && !is_supported_operator(full_name(node))) {
          ++missing[full_name(node)];
        } else if (function != nullptr && seen.insert(function).second &&
                   reading_.own_functions.at(function) == nullptr) {
          bodies.push_back(&function->nodes);
        }
      }
    }
    std::vector<std::string> names;
    for (const auto& [name, count] : missing) {
      names.push_back(count == 1 ? name : concat(name, " (", count, " nodes)"));
    }
    if (!names.empty()) {
      throw ValueError("it needs operators that samebits does not have: ", join(names));
    }
  }

  ValueId add_initializer(const std::string& name, const Tensor& tensor) {
    const ValueId stored = builder_.constant(tensor, name);
    const auto packed = model_.nibble_shapes.find(name);
    if (packed == model_.nibble_shapes.end()) {
      return reading_.widener.source(builder_, stored);
    }
    const ValueId codes = emit_unpack(
        builder_, stored, integer_format(4, tensor.dtype() == DType::kInt8), packed->second);
    nibbles_[codes] = packed->first;
    return codes;
  }

  bool is_initializer(ValueId value) const {
    return builder_[value].is_fixed() || nibbles_.contains(value);
  }

  // They are widened to bytes, which only some operators cannot tell.
  void check_nibbles() const {
    std::vector<int> uses = graph_.count_uses();
    for (const Node& node : graph_.nodes) {
      for (const ValueId input : node.inputs) {
        if (input != kNoValue &&
            (node.op == "DequantizeLinear" || node.op == "Cast" || !node.bodies.empty())) {
          --uses[input];
        }
      }
    }
    for (const auto& [codes, name] : nibbles_) {
      if (uses[codes] > 0) {
        throw TypeError("the tensor '", name,
                        "' is INT4 or UINT4, which only DequantizeLinear and Cast may read");
      }
    }
  }

  void add_input(const onnx::Port& port, Scope& scope) {
    ValueInfo info;
    try {
      info.dtype = dtype_from_onnx(port.element_type);
    } catch (const TypeError& error) {
      throw TypeError("in the input '", port.name, "', ", error.what());
    }
    if (port.shape) {
      Dims& shape = info.shape.emplace();
      for (const DeclaredDim& dim : *port.shape) {
        const auto* name = std::get_if<std::string>(&dim);
        const Dim named = name != nullptr ? Dim::named(*name) : Dim::unknown();
        const Dim any =
            named.is_unknown() ? Dim::opaque(std::ssize(graph_.values), std::ssize(shape)) : named;
        shape.push_back(std::holds_alternative<int64_t>(dim) ? std::get<int64_t>(dim) : any);
      }
    }
    const ValueId value = graph_.add_value(info, port.name);
    scope.define(port.name, reading_.widener.source(builder_, value));
    graph_.inputs.push_back({port.name, value, port.shape});
  }

  static SourceNode resolve(const onnx::Node& node, const std::set<std::string>& used,
                            const Scope& scope) {
    SourceNode source{{full_name(node), scope.name_prefix + node.name, {}, {}, node.attributes},
                      scope.opset,
                      node.outputs.size()};
    for (const std::string& input : node.inputs) {
      source.inputs.push_back(input.empty() ? kNoValue : scope.find(input));
    }
    while (!source.inputs.empty() && source.inputs.back() == kNoValue) {
      source.inputs.pop_back();
    }
    // Split's outputs decide how it splits; any other operator's unused ones can go.
    while (node.op != "Split" && source.output_count > 1 &&
           !used.contains(node.outputs[source.output_count - 1])) {
      --source.output_count;
    }
    for (const auto& [name, argument] : node.references) {
      if (const auto given = scope.arguments.find(argument); given != scope.arguments.end()) {
        source.attributes[name] = given->second;
      }
    }
    return source;
  }

  void add_nodes(const std::vector<onnx::Node>& nodes, const std::vector<std::string>& outputs,
                 Scope& scope) {
    const std::set<std::string> used = used_names(nodes, outputs);
    for (const onnx::Node* node : in_running_order(nodes)) {
      reading_.budget.spend_on(*node);
      reading_.budget.spend(scope.name_prefix.size());
      const std::vector<ValueId> results = add_node(*node, resolve(*node, used, scope), scope);
      for (size_t index = 0; index < std::min(results.size(), node->outputs.size()); ++index) {
        const std::string& name = node->outputs[index];
        if (name.empty()) {
          continue;
        }
        scope.define(name, results[index]);
        if (builder_[results[index]].name.empty()) {
          graph_.values[results[index]].name = name;
        }
      }
    }
  }

  // The one node that a call stands for, if the function is one of samebits' own.
  std::optional<Node> own_operator(const onnx::Function& function, const SourceNode& call) {
    const onnx::OperatorFunction* own = reading_.own_functions.at(&function);
    if (own == nullptr) {
      return std::nullopt;
    }
    Node node{own->op, call.name, call.inputs, {}, own->attributes};
    for (const auto& [name, example] : own->function.defaults) {
      const Attributes& given =
          call.attributes.contains(name) ? call.attributes : function.defaults;
      if (!given.contains(name) || given.at(name).index() != example.index()) {
        throw ValueError("in ", call.label(), ", the attribute '", name,
                         "' is missing or has the wrong type");
      }
      node.attributes[name] = given.at(name);
    }
    return raise_weights(builder_, node);
  }

  std::vector<ValueId> call(const onnx::Function& function, const SourceNode& node,
                            const Scope& caller) {
    builder_.set_node_name(node.name);
    if (std::optional<Node> own = own_operator(function, node)) {
      return builder_.emit(std::move(*own), function.outputs.size());
    }
    if (caller.depth == kDeepestNesting) {
      throw ValueError("the function '", function.name, "' calls itself, or is nested more than ",
                       kDeepestNesting, " deep");
    }
    reading_.budget.spend_on(function);
    Scope scope{{},
                function.opsets.contains("") ? checked_opset(function.opsets) : caller.opset,
                node.attributes,
                node.name + '/',
                caller.depth + 1};
    scope.arguments.insert(function.defaults.begin(), function.defaults.end());
    for (size_t index = 0; index < function.inputs.size(); ++index) {
      scope.define(function.inputs[index], node.input(index));
    }
    add_nodes(function.nodes, function.outputs, scope);
    std::vector<ValueId> results;
    for (const std::string& output : function.outputs) {
      if (results.emplace_back(scope.find(output)) == kNoValue) {
        throw ValueError("the function '", function.name, "' returns an input that was left out");
      }
    }
    return results;
  }

  const onnx::Model& model_;
  Graph& graph_;
  GraphBuilder builder_;
  Reading& reading_;
  std::map<ValueId, std::string> nibbles_;
};

}  // namespace

LoadedModel read_onnx(const std::filesystem::path& path, const StandInReader& stand_ins) {
  try {
    onnx::Model model = onnx::parse_model(path);
    if (!stand_ins) {
      onnx::stack_sequences(model);
    }
    LoadedModel loaded{{}, model.stored_bytes};
    Reading reading{stand_ins, model.opsets};
    Importer(model, loaded.graph, reading).import();
    if (!stand_ins) {
      assign_seeds(loaded.graph);
    }
    return loaded;
  } catch (const FileError& error) {
    throw ModelError(error.fields());
  } catch (const std::runtime_error& error) {
    throw ModelError({.action = "load", .path = path, .reason = error.what()});
  }
}

}  // namespace samebits
