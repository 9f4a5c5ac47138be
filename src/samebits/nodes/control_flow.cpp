#include "samebits/nodes/control_flow.h"

#include <algorithm>
#include <unordered_map>

#include "samebits/nodes/operator.h"

namespace samebits {

namespace {

using Infos = std::vector<ValueInfo>;

// What a body gives for these inputs; nothing if it would fail on them, which matters only if it
// runs.
std::optional<Infos> infer_body(const Graph& body, const Infos& inputs) {
  SizeNames names;
  std::unordered_map<ValueId, ValueInfo> infos;
  const auto info = [&](ValueId id) -> const ValueInfo* {
    const auto found = infos.find(id);
    return found != infos.end() ? &found->second : &body.values[id];
  };
  for (size_t index = 0; index < inputs.size(); ++index) {
    infos[body.inputs[index].value] = names.inward(inputs[index]);
  }
  try {
    for (const Node& node : body.nodes) {
      std::vector<const ValueInfo*> arguments;
      for (const ValueId input : node.inputs) {
        arguments.push_back(input == kNoValue ? nullptr : info(input));
      }
      Infos results = infer_outputs(node, arguments);
      for (size_t index = 0; index < results.size(); ++index) {
        infos[node.outputs[index]] = std::move(results[index]);
      }
    }
  } catch (const ValueError&) {
    return std::nullopt;
  }
  Infos outputs;
  for (const Port& output : body.outputs) {
    outputs.push_back(names.outward(*info(output.value)));
  }
  return outputs;
}

DType output_dtype(const Graph& body, size_t index) {
  return body.values[body.outputs[index].value].dtype;
}

std::optional<Dims> either_shape(const std::optional<Dims>& a, const std::optional<Dims>& b) {
  if (!a || !b || a->size() != b->size()) {
    return std::nullopt;
  }
  Dims shape = *a;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = shape[axis] == (*b)[axis] ? shape[axis] : Dim::unknown();
  }
  return shape;
}

// The value of an input that holds one number, if it is known.
std::optional<Dim> single_element(const Inference& node, size_t index) {
  const ValueInfo& info = node.input(index);
  if (info.shape) {
    unify(product(*info.shape), 1);
  }
  return info.elements ? std::optional(info.elements->front()) : std::nullopt;
}

DType if_dtype(const Inference& node) {
  node.expect(0, {DType::kBool});
  for (const auto& body : node.node.bodies) {
    if (body->outputs.size() != node.outputs.size()) {
      throw ValueError("it has ", node.outputs.size(), " outputs, and a branch gives ",
                       body->outputs.size());
    }
  }
  return output_dtype(*node.node.bodies[0], 0);
}

void if_shapes(Inference& node) {
  const std::optional<Dim> condition = single_element(node, 0);
  std::vector<Infos> possible;
  for (size_t branch = 0; branch < 2; ++branch) {
    if (condition && condition->is_constant() && (*condition == 0) == (branch == 0)) {
      continue;
    }
    const Graph& body = *node.node.bodies[branch];
    Infos inputs;
    for (size_t index = 0; index < body.inputs.size(); ++index) {
      inputs.push_back(node.input(input_offset(node.node, branch) + index));
    }
    if (std::optional<Infos> outputs = infer_body(body, inputs)) {
      possible.push_back(std::move(*outputs));
    }
  }
  for (size_t index = 0; index < node.outputs.size(); ++index) {
    ValueInfo& output = node.outputs[index];
    output.dtype = output_dtype(*node.node.bodies[0], index);
    if (const DType other = output_dtype(*node.node.bodies[1], index); other != output.dtype) {
      throw TypeError("its output ", index, " is ", output.dtype, " in one branch and ", other,
                      " in the other");
    }
    if (!possible.empty()) {
      output.shape = either_shape(possible.front()[index].shape, possible.back()[index].shape);
    }
  }
}

DType loop_dtype(const Inference& node) {
  node.expect(0, {DType::kInt64});
  node.expect(1, {DType::kBool});
  if (!node.has(0) && !node.has(1)) {
    throw ValueError("it has neither a count nor a condition, so it would never end");
  }
  const Graph& body = *node.node.bodies[0];
  const size_t carried = carried_count(node.node);
  if (body.outputs.size() != node.outputs.size() + 1 || node.outputs.size() < carried ||
      output_dtype(body, 0) != DType::kBool) {
    throw ValueError("its body must give a bool, and then the node's outputs, of which ", carried,
                     " are carried");
  }
  for (size_t index = 0; index < carried; ++index) {
    node.expect(kFirstCarried + index, {output_dtype(body, 1 + index)});
  }
  return output_dtype(body, 1);
}

// Shapes are known only where an iteration leaves the carried ones as it found them.
void loop_shapes(Inference& node) {
  const Graph& body = *node.node.bodies[0];
  const size_t carried = carried_count(node.node);
  Infos inputs{body.values[body.inputs[0].value], body.values[body.inputs[1].value]};
  for (size_t index = kFirstCarried; index < body.inputs.size(); ++index) {
    const ValueInfo& input = node.input(index);
    inputs.push_back(index < kFirstCarried + carried ? ValueInfo{input.dtype, input.shape, {}, {}}
                                                     : input);
  }
  const std::optional<Infos> outputs = infer_body(body, inputs);
  bool is_steady = outputs.has_value();
  for (size_t index = 0; is_steady && index < carried; ++index) {
    is_steady = (*outputs)[1 + index].shape == inputs[kFirstCarried + index].shape;
  }
  const Dim count = node.has(0) ? single_element(node, 0).value_or(Dim::unknown()) : Dim::unknown();
  for (size_t index = 0; index < node.outputs.size(); ++index) {
    ValueInfo& output = node.outputs[index];
    output.dtype = output_dtype(body, 1 + index);
    output.shape = is_steady ? (*outputs)[1 + index].shape : std::nullopt;
    if (output.shape && index >= carried) {
      output.shape->insert(output.shape->begin(),
                           node.has(1) || !count.is_never_negative() ? Dim::unknown() : count);
    }
  }
}

void run_in_session(const Call& /*call*/) { throw ValueError("only a Session can run its body"); }

// Returns the node's inputs that the body still captures.
std::vector<ValueId> settle_body(const Graph& outer, const Node& node, size_t index, Graph& body) {
  const std::vector<int> uses = body.count_uses();
  const std::vector<Port> ports = body.inputs;
  body.inputs.resize(own_input_count(node));
  std::vector<ValueId> captured;
  for (size_t port = body.inputs.size(); port < ports.size(); ++port) {
    const ValueId source = node.inputs[input_offset(node, index) + port];
    if (outer.values[source].constant) {
      body.values[ports[port].value] = outer.values[source];
    } else if (uses[ports[port].value] > 0) {
      body.inputs.push_back(ports[port]);
      captured.push_back(source);
    }
  }
  return captured;
}

}  // namespace

size_t carried_count(const Node& loop) { return loop.attributes.integer("carried"); }

size_t own_input_count(const Node& node) {
  return node.op == "If" ? 0 : first_carried(node) + carried_count(node);
}

size_t input_offset(const Node& node, size_t body) {
  return node.op == "If" ? 1 + body * node.bodies[0]->inputs.size() : 0;
}

ValueInfo SizeNames::inward(const ValueInfo& outer) {
  ValueInfo inner = outer;
  for (std::optional<Dims>* dims : {&inner.shape, &inner.elements}) {
    for (size_t index = 0; *dims && index < (*dims)->size(); ++index) {
      Dim& dim = (**dims)[index];
      if (dim.is_constant()) {
        continue;
      }
      if (dim.is_unknown() || !dim.is_never_negative()) {
        dim = Dim::unknown();
        continue;
      }
      const Dim name =
          inner_.try_emplace(dim, Dim::named(concat("outer", inner_.size()))).first->second;
      outer_.try_emplace(name, dim);
      dim = name;
    }
  }
  return inner;
}

ValueInfo SizeNames::outward(const ValueInfo& inner) const {
  ValueInfo outer{inner.dtype, inner.shape, {}, {}};
  for (size_t axis = 0; outer.shape && axis < outer.shape->size(); ++axis) {
    Dim& dim = (*outer.shape)[axis];
    if (!dim.is_constant()) {
      dim = outer_.contains(dim) ? outer_.at(dim) : Dim::unknown();
    }
  }
  return outer;
}

ValueId add_body_input(Graph& body, const ValueInfo& info, const std::string& name) {
  const ValueId value = body.add_value({info.dtype, info.shape, {}, {}}, name);
  body.inputs.push_back({concat(body.inputs.size(), ':', name), value, {}});
  return value;
}

void change_bodies(Graph& graph, FunctionRef<void(Graph&)> change) {
  for (Node& node : graph.nodes) {
    for (std::shared_ptr<const Graph>& body : node.bodies) {
      auto copy = std::make_shared<Graph>(*body);
      change(*copy);
      body = std::move(copy);
    }
  }
}

void settle_captures(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (node.bodies.empty()) {
      continue;
    }
    Node settled = node;
    settled.inputs.resize(input_offset(node, 0) + own_input_count(node));
    for (size_t index = 0; index < node.bodies.size(); ++index) {
      auto body = std::make_shared<Graph>(*node.bodies[index]);
      const std::vector<ValueId> captured = settle_body(graph, node, index, *body);
      settled.inputs.insert(settled.inputs.end(), captured.begin(), captured.end());
      settled.bodies[index] = std::move(body);
    }
    node = std::move(settled);
  }
  graph.remove_unused();
}

bool has_node(const Graph& graph, const std::function<bool(const Node&)>& predicate) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return predicate(node) || std::ranges::any_of(node.bodies, [&](const auto& body) {
             return has_node(*body, predicate);
           });
  });
}

void add_control_flow_operators(OperatorTable& table) {
  table.add("If", 1, kAnyNumber, if_dtype, if_shapes, run_in_session, {.max_outputs = kAnyNumber});
  table.add("Loop", 0, kAnyNumber, loop_dtype, loop_shapes, run_in_session,
            {.attributes = "carried", .max_outputs = kAnyNumber});
}

}  // namespace samebits
