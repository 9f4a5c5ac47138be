#include "samebits/onnx/import_bodies.h"

#include <numeric>
#include <set>

#include "samebits/nodes/control_flow.h"
#include "samebits/onnx/lift_formula.h"
#include "samebits/onnx/sequences.h"

namespace samebits {

namespace {

using lifts::Expr;

std::set<std::string> outer_names(const onnx::Model& subgraph) {
  std::set<std::string> names;
  for (const onnx::Port& output : subgraph.outputs) {
    names.insert(output.name);
  }
  for (const onnx::Node& node : subgraph.nodes) {
    const std::vector<std::string> read = names_read_by(node);
    names.insert(read.begin(), read.end());
  }
  names.erase("");
  for (const onnx::Node& node : subgraph.nodes) {
    for (const std::string& output : node.outputs) {
      names.erase(output);
    }
  }
  for (const onnx::Port& input : subgraph.inputs) {
    names.erase(input.name);
  }
  for (const auto& [name, tensor] : subgraph.initializers) {
    names.erase(name);
  }
  return names;
}

const onnx::Model& subgraph_of(const onnx::Node& written, const Node& node, const char* name,
                               size_t inputs) {
  const auto found = written.subgraphs.find(name);
  if (found == written.subgraphs.end() || found->second->inputs.size() != inputs) {
    throw ValueError("in ", node.label(), ", ", name, " must be a graph with ", inputs, " inputs");
  }
  return *found->second;
}

// An input of a Scan, of which each iteration sees one slice.
struct Scanned {
  ValueId value;
  int64_t axis;
  bool is_reversed;
};

class BodyImporter {
 public:
  // With `scanned`, the node is a Loop and the subgraph is that of a Scan.
  BodyImporter(const Graph& graph, const OuterReader& outer, Node& node,
               std::vector<Scanned> scanned = {})
      : graph_(graph), outer_(outer), node_(node), scanned_(std::move(scanned)) {}

  // Shapes help to fuse the body. It must do without if they change from one iteration to the next,
  // or if it does not fit them, as a branch may not that is taken for other shapes.
  void add(const onnx::Model& subgraph) {
    const size_t input_count = node_.inputs.size();
    try {
      std::shared_ptr<Graph> body = import(subgraph, true);
      if (keeps_carried_shapes(*body)) {
        node_.bodies.push_back(std::move(body));
        return;
      }
    } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): any other mistake comes again
    }
    node_.inputs.resize(input_count);
    node_.bodies.push_back(import(subgraph, false));
  }

  std::shared_ptr<Graph> import(const onnx::Model& subgraph, bool with_shapes) {
    auto body = std::make_shared<Graph>();
    SizeNames sizes;
    NamedValues given;
    const auto take = [&](const std::string& name, ValueId source) {
      const ValueInfo& info = graph_.values[source];
      given[name] = add_body_input(
          *body, with_shapes ? sizes.inward(info) : ValueInfo{info.dtype, {}, {}, {}}, name);
    };
    if (!scanned_.empty()) {
      GraphBuilder builder(*body);
      builder.set_node_name(node_.name);
      const Expr time{&builder,
                      add_body_input(*body, ValueInfo::of_shape(DType::kInt64, {}), "time")};
      body->outputs.push_back(
          {"", add_body_input(*body, ValueInfo::of_shape(DType::kBool, {}), "go_on"), {}});
      auto port = subgraph.inputs.begin();
      for (size_t index = kFirstCarried; index < own_input_count(node_); ++index) {
        take(port++->name, node_.inputs[index]);
      }
      for (const auto& [value, axis, is_reversed] : scanned_) {
        take(port->name, node_.inputs.emplace_back(value));
        ValueId& slice = given[port++->name];
        slice = lifts::emit("Gather", {Expr{&builder, slice}, is_reversed ? -1 - time : time},
                            {{"axis", axis}})
                    .id;
      }
    }
    for (size_t index = 0; scanned_.empty() && index < subgraph.inputs.size(); ++index) {
      const onnx::Port& port = subgraph.inputs[index];
      if (index >= first_carried(node_)) {
        take(port.name, node_.inputs[index]);
        continue;
      }
      const Shape shape = port.shape && port.shape->size() == 1 ? Shape{1} : Shape{};
      given[port.name] = add_body_input(
          *body, ValueInfo::of_shape(index == 0 ? DType::kInt64 : DType::kBool, shape), port.name);
    }
    for (const std::string& name : outer_names(subgraph)) {
      const ValueId source = outer_.find(name);
      if (source == kNoValue) {
        given[name] = kNoValue;
      } else if (graph_.values[source].is_fixed()) {
        given[name] = body->add_value(graph_.values[source], graph_.values[source].name);
      } else {
        take(name, source);
        node_.inputs.push_back(source);
      }
    }
    for (const ValueId output : outer_.add_nodes(subgraph, *body, given)) {
      body->outputs.push_back({"", output, {}});
    }
    return body;
  }

 private:
  bool keeps_carried_shapes(const Graph& body) const {
    for (size_t port = kFirstCarried; port < own_input_count(node_); ++port) {
      const std::optional<Dims>& before = body.values[body.inputs[port].value].shape;
      if (port > body.outputs.size() ||
          (before && before != body.values[body.outputs[port - 1].value].shape)) {
        return false;
      }
    }
    return true;
  }

  const Graph& graph_;
  const OuterReader& outer_;
  Node& node_;
  std::vector<Scanned> scanned_;
};

// An If whose condition is known is its branch, which then fuses with what surrounds it.
std::vector<ValueId> inline_branch(Graph& graph, const onnx::Model& branch,
                                   const OuterReader& outer) {
  NamedValues given;
  for (const std::string& name : outer_names(branch)) {
    given[name] = outer.find(name);
  }
  return outer.add_nodes(branch, graph, given);
}

// An attribute with a number for each of `count` inputs or outputs.
Ints one_for_each(const Node& node, const char* name, size_t count) {
  const Ints* given = node.attributes.find_as<Ints>(name);
  if (given != nullptr && given->size() != count) {
    throw ValueError("in ", node.label(), ", ", name, " is [", join(*given), "]; it must be ",
                     count, " numbers");
  }
  return given != nullptr ? *given : Ints(count);
}

// A Loop stacks its slices along a new first axis. This joins them along any axis, new or not.
Expr joined_along(const Node& node, Expr stack, int64_t axis, bool is_new) {
  if (axis != 0) {
    if (stack.rank() < 0) {
      throw ValueError("in ", node.label(), ", slices are joined along axis ", axis,
                       ", so their number of axes must be known");
    }
    axis = normalize_axis(axis, stack.rank() - (is_new ? 0 : 1));
    Ints order(stack.rank());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin(), order.begin() + 1, order.begin() + axis + 1);
    stack = transposed(stack, order);
  }
  if (is_new) {
    return stack;
  }
  const Expr before = lifts::emit("Shape", {stack}, {{"end", axis}});
  const Expr slices = size_of_axis(stack, axis);
  return reshape_to(stack, {before, slices * size_of_axis(stack, axis + 1),
                            lifts::emit("Shape", {stack}, {{"start", axis + 2}})});
}

// The longest of the scanned axes, so that a shorter one fails when its slices run out.
Expr step_count(GraphBuilder& builder, const std::vector<Scanned>& scanned) {
  Expr count;
  for (const Scanned& input : scanned) {
    const Expr size = size_of_axis(Expr{&builder, input.value}, input.axis);
    const bool is_same = count && count->elements && count->elements == size->elements &&
                         !size->elements->empty() && !size->elements->front().is_unknown();
    count = !count || is_same ? size : lifts::emit("Max", {count, size});
  }
  return lifts::emit("Squeeze", {count});
}

}  // namespace

std::vector<std::string> names_read_by(const onnx::Node& node) {
  std::vector<std::string> names = node.inputs;
  for (const auto& [attribute, subgraph] : node.subgraphs) {
    const std::set<std::string> outer = outer_names(*subgraph);
    names.insert(names.end(), outer.begin(), outer.end());
  }
  return names;
}

std::vector<ValueId> import_control_flow(Graph& graph, const onnx::Node& written,
                                         const SourceNode& source, const OuterReader& outer) {
  const bool is_if = source.op == "If";
  Node node{source.op, source.name, source.inputs, {}, {}};
  node.inputs.resize(is_if ? 1 : std::max(node.inputs.size(), kFirstCarried), kNoValue);
  if (std::count(node.inputs.begin() + (is_if ? 0 : int64_t{kFirstCarried}), node.inputs.end(),
                 kNoValue) > 0) {
    throw ValueError("in ", node.label(), ", an input is missing");
  }
  BodyImporter importer(graph, outer, node);
  if (is_if) {
    const std::array branches{&subgraph_of(written, node, "then_branch", 0),
                              &subgraph_of(written, node, "else_branch", 0)};
    const std::optional<Dims> condition = graph.values[node.inputs[0]].elements;
    if (condition == Dims{0} || condition == Dims{1}) {
      return inline_branch(graph, *branches[condition == Dims{0} ? 1 : 0], outer);
    }
    importer.add(*branches[0]);
    importer.add(*branches[1]);
  } else {
    node.attributes["carried"] = static_cast<int64_t>(node.inputs.size() - kFirstCarried);
    importer.add(subgraph_of(written, node, "body", node.inputs.size()));
  }
  // A Loop may leave its last outputs unnamed.
  const size_t given = node.bodies[0]->outputs.size();
  GraphBuilder builder(graph);
  builder.set_node_name(source.name);
  std::vector<ValueId> outputs =
      builder.emit(node, std::max(written.outputs.size(), is_if || given == 0 ? given : given - 1));
  if (!is_if && source.attributes.contains(onnx::kJoinedAxes)) {
    const std::span stacks = std::span(outputs).subspan(carried_count(node));
    const Ints axes = one_for_each(source, onnx::kJoinedAxes, stacks.size());
    const Ints new_axes = one_for_each(source, onnx::kNewAxes, stacks.size());
    for (size_t index = 0; index < stacks.size(); ++index) {
      stacks[index] =
          joined_along(source, {&builder, stacks[index]}, axes[index], new_axes[index] != 0).id;
    }
  }
  return outputs;
}

std::vector<ValueId> import_scan(Graph& graph, const onnx::Node& written, const SourceNode& source,
                                 const OuterReader& outer) {
  check_opset(source);
  const int64_t scanned_count = source.attributes.integer("num_scan_inputs");
  if (scanned_count < 1 || scanned_count > std::ssize(source.inputs) ||
      std::ranges::count(source.inputs, kNoValue) > 0) {
    throw ValueError("in ", source.label(), ", num_scan_inputs is ", scanned_count,
                     "; it must be from 1 to the number of inputs, which must all be given");
  }
  const int64_t states = std::ssize(source.inputs) - scanned_count;
  const Ints input_axes = one_for_each(source, "scan_input_axes", scanned_count);
  const Ints input_directions = one_for_each(source, "scan_input_directions", scanned_count);
  std::vector<Scanned> scanned;
  for (int64_t index = 0; index < scanned_count; ++index) {
    const ValueId input = source.inputs[states + index];
    const std::optional<Dims>& shape = graph.values[input].shape;
    const int64_t rank = shape ? std::ssize(*shape) : kMaxRank;
    if (input_axes[index] < -rank || input_axes[index] >= rank) {
      throw ValueError("in ", source.label(), ", an input is scanned along axis ",
                       input_axes[index], ", which it does not have");
    }
    scanned.push_back({input, input_axes[index], input_directions[index] != 0});
  }
  GraphBuilder builder(graph);
  builder.set_node_name(source.name);
  Node loop{
      "Loop", source.name, {step_count(builder, scanned).id, kNoValue}, {}, {{"carried", states}}};
  loop.inputs.insert(loop.inputs.end(), source.inputs.begin(), source.inputs.begin() + states);
  const onnx::Model& body = subgraph_of(written, source, "body", source.inputs.size());
  BodyImporter(graph, outer, loop, scanned).add(body);
  std::vector<ValueId> outputs =
      builder.emit(loop, std::max({written.outputs.size(), body.outputs.size(), size_t{1}}));
  const std::span stacks = std::span(outputs).subspan(states);
  const Ints axes = one_for_each(source, "scan_output_axes", stacks.size());
  const Ints directions = one_for_each(source, "scan_output_directions", stacks.size());
  for (size_t index = 0; index < stacks.size(); ++index) {
    const Expr stack{&builder, stacks[index]};
    stacks[index] =
        joined_along(source, directions[index] != 0 ? backwards(stack) : stack, axes[index], true)
            .id;
  }
  return outputs;
}

std::vector<ValueId> keep_scan(Graph& graph, const onnx::Node& written, const SourceNode& source,
                               const OuterReader& outer) {
  Node scan = source;
  scan.attributes["carried"] = std::ssize(scan.inputs);
  const onnx::Model& body = subgraph_of(written, scan, "body", scan.inputs.size());
  scan.bodies.push_back(BodyImporter(graph, outer, scan).import(body, false));
  while (scan.outputs.size() < body.outputs.size()) {
    scan.outputs.push_back(graph.add_value({}));
  }
  return graph.nodes.emplace_back(std::move(scan)).outputs;
}

}  // namespace samebits
