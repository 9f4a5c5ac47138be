#include "samebits/onnx/import_bodies.h"

#include <set>

#include "samebits/nodes/control_flow.h"

namespace samebits {

namespace {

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

class BodyImporter {
 public:
  BodyImporter(const Graph& graph, const OuterReader& outer, Node& node)
      : graph_(graph), outer_(outer), node_(node) {}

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
    for (size_t index = 0; index < subgraph.inputs.size(); ++index) {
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
  if (source.op == "Scan") {
    Node scan = source;
    scan.attributes["carried"] = std::ssize(scan.inputs);
    const onnx::Model& body = subgraph_of(written, scan, "body", scan.inputs.size());
    scan.bodies.push_back(BodyImporter(graph, outer, scan).import(body, false));
    while (scan.outputs.size() < body.outputs.size()) {
      scan.outputs.push_back(graph.add_value({}));
    }
    return graph.nodes.emplace_back(std::move(scan)).outputs;
  }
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
  return GraphBuilder(graph).emit(
      std::move(node), std::max(written.outputs.size(), is_if || given == 0 ? given : given - 1));
}

}  // namespace samebits
