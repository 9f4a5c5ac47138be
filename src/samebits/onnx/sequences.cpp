#include "samebits/onnx/sequences.h"

#include <algorithm>

#include "samebits/nodes/control_flow.h"
#include "samebits/onnx/import_bodies.h"

namespace samebits::onnx {

namespace {

using Names = std::vector<std::string>;

Names names_of(const std::vector<Port>& ports) {
  Names names(ports.size());
  std::transform(ports.begin(), ports.end(), names.begin(), std::mem_fn(&Port::name));
  return names;
}

bool is_standard(const Node& node, std::string_view op) {
  return node.op == op && node.domain.empty() && node.references.empty();
}

// Who reads and who gives each name of one graph.
class NameIndex {
 public:
  NameIndex(std::vector<Node>& nodes, const Names& outputs) {
    for (Node& node : nodes) {
      for (const std::string& name : names_read_by(node)) {
        readers_[name].push_back(&node);
      }
      if (node.outputs.size() == 1) {
        sources_[node.outputs[0]] = &node;
      }
    }
    for (const std::string& name : outputs) {
      readers_[name].push_back(nullptr);
    }
  }

  size_t uses(const std::string& name) { return readers_[name].size(); }

  // The node whose first input is the name, if it is of this form and nothing else reads the name.
  Node* only_reader(const std::string& name, std::string_view op, size_t inputs) {
    Node* node = uses(name) == 1 ? readers_[name][0] : nullptr;
    return node != nullptr && is_standard(*node, op) && node->inputs.size() == inputs &&
                   node->inputs[0] == name && node->outputs.size() == 1
               ? node
               : nullptr;
  }

  bool is_empty_sequence(const std::string& name) {
    return sources_[name] != nullptr && is_standard(*sources_[name], "SequenceEmpty");
  }

 private:
  std::map<std::string, std::vector<Node*>> readers_;
  std::map<std::string, Node*> sources_;
};

// It is erased once no index points to its graph.
void drop(Node& node) { node = {}; }
bool is_dropped(const Node& node) { return node.op.empty() && node.outputs.empty(); }

void stack_in_loop(Node& loop, Model& body, NameIndex& outer) {
  const size_t carried = loop.inputs.size() - kFirstCarried;
  if (body.inputs.size() != loop.inputs.size() || body.outputs.size() != loop.outputs.size() + 1 ||
      loop.outputs.size() < carried) {
    return;
  }
  NameIndex inner(body.nodes, names_of(body.outputs));
  Ints axes(loop.outputs.size() - carried, 0);
  Ints new_axes(axes.size(), 1);
  for (auto index = static_cast<int64_t>(carried); index-- > 0;) {
    const int64_t port = int64_t{kFirstCarried} + index;
    Node* insert = inner.only_reader(body.inputs[port].name, "SequenceInsert", 2);
    Node* join = outer.only_reader(loop.outputs[index], "ConcatFromSequence", 1);
    if (insert == nullptr || join == nullptr || !outer.is_empty_sequence(loop.inputs[port]) ||
        insert->outputs[0] != body.outputs[1 + index].name || inner.uses(insert->outputs[0]) != 1) {
      continue;
    }
    loop.inputs.erase(loop.inputs.begin() + port);
    body.inputs.erase(body.inputs.begin() + port);
    loop.outputs.erase(loop.outputs.begin() + index);
    body.outputs.erase(body.outputs.begin() + 1 + index);
    loop.outputs.push_back(join->outputs[0]);
    body.outputs.push_back({insert->inputs[1], 0, {}});
    axes.push_back(join->attributes.integer("axis"));
    new_axes.push_back(join->attributes.integer("new_axis", 0));
    drop(*insert);
    drop(*join);
  }
  std::erase_if(body.nodes, is_dropped);
  loop.attributes[kJoinedAxes] = axes;
  loop.attributes[kNewAxes] = new_axes;
}

bool joins_sequence(const std::vector<Node>& nodes) {
  return std::ranges::any_of(nodes, [](const Node& node) {
    return node.op == "ConcatFromSequence" ||
           std::ranges::any_of(node.subgraphs, [](const auto& entry) {
             return joins_sequence(entry.second->nodes);
           });
  });
}

void stack_in_graph(std::vector<Node>& nodes, const Names& outputs) {
  if (!joins_sequence(nodes)) {
    return;
  }
  NameIndex before(nodes, outputs);
  for (Node& node : nodes) {
    for (auto& [attribute, subgraph] : node.subgraphs) {
      auto copy = std::make_shared<Model>(*subgraph);
      stack_in_graph(copy->nodes, names_of(copy->outputs));
      if (is_standard(node, "Loop") && attribute == "body" && node.inputs.size() > kFirstCarried) {
        stack_in_loop(node, *copy, before);
      }
      subgraph = std::move(copy);
    }
  }
  NameIndex after(nodes, outputs);
  for (Node& node : nodes) {
    if (node.op == "SequenceEmpty" && node.outputs.size() == 1 &&
        after.uses(node.outputs[0]) == 0) {
      drop(node);
    }
  }
  std::erase_if(nodes, is_dropped);
}

}  // namespace

void stack_sequences(Model& model) {
  stack_in_graph(model.nodes, names_of(model.outputs));
  for (Function& function : model.functions) {
    stack_in_graph(function.nodes, function.outputs);
  }
}

}  // namespace samebits::onnx
