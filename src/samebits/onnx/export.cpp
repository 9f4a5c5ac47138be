// From Graph to onnx::Model: gives everything a unique name, and calls functions for fused nodes.
#include <set>

#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/operator.h"
#include "samebits/nodes/tiled.h"
#include "samebits/onnx/functions.h"
#include "samebits/onnx/onnx.h"
#include "samebits/onnx/stored_constants.h"
#include "samebits/onnx/stored_weights.h"

namespace samebits {

namespace {

class UniqueNames {
 public:
  std::string claim(const std::string& wanted) {
    std::string name = wanted;
    while (!taken_.insert(name).second) {
      name = concat(wanted, '_', ++suffixes_[wanted]);
    }
    return name;
  }

 private:
  std::set<std::string> taken_;
  std::map<std::string, int> suffixes_;
};

// The declared names where they agree with inference, which knows better: files go stale.
std::optional<std::vector<DeclaredDim>> output_shape(const Port& port, const Value& value) {
  if (!value.shape) {
    return port.declared;
  }
  std::vector<DeclaredDim> shape(value.shape->size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Dim& dim = (*value.shape)[axis];
    if (dim.is_constant()) {
      shape[axis] = dim.value();
    } else if (port.declared && port.declared->size() == shape.size() &&
               std::holds_alternative<std::string>((*port.declared)[axis])) {
      shape[axis] = (*port.declared)[axis];
    }
  }
  return shape;
}

// What a graph shares with its bodies. Names are unique in the whole file, and constants are all
// the outermost graph's.
struct File {
  onnx::Model model;
  UniqueNames value_names;
  UniqueNames node_names;
  StoredConstants constants;
  StoredConstants nibbles;
};

class Exporter {
 public:
  // `depth` counts the bodies that the graph is, or is inside.
  Exporter(const Graph& graph, File& file, int depth = 0)
      : graph_(lower_weights(graph)), names_(graph_.values.size()), file_(file), depth_(depth) {}

  onnx::Model export_model() {
    model_.opsets[""] = onnx::kWrittenOpset;
    model_.metadata = graph_.metadata;
    for (const Port& input : graph_.inputs) {
      names_[input.value] = value_names_.claim(input.name);
      model_.inputs.push_back(
          {input.name, onnx_code(graph_.values[input.value].dtype), input.declared});
    }
    for (Port& output : graph_.outputs) {
      // A 16-bit input that is also an output was read as two casts, whose result needs no name.
      const auto input = std::ranges::find(graph_.inputs, output.name, &Port::name);
      output.value = input != graph_.inputs.end() ? input->value : output.value;
      const Value& value = graph_.values[output.value];
      value_names_.claim(output.name);
      if (names_[output.value].empty() && !value.constant) {
        names_[output.value] = output.name;
      }
      model_.outputs.push_back({output.name, onnx_code(value.dtype), output_shape(output, value)});
    }
    for (const Node& node : graph_.nodes) {
      add_node(node);
    }
    std::set<std::string_view> copied;
    for (const Port& output : graph_.outputs) {
      if (name_of(output.value) != output.name && copied.insert(output.name).second) {
        model_.nodes.push_back({"Identity", {name_of(output.value)}, {output.name}});
      }
    }

    return std::move(model_);
  }

 private:
  std::string name_of(ValueId id, bool may_share = true) {
    if (id == kNoValue) {
      return "";
    }
    if (names_[id].empty()) {
      const Value& value = graph_.values[id];
      if (const auto stored = may_share ? file_.constants.find(value.constant) : std::nullopt) {
        return names_[id] = *stored;
      }
      names_[id] = value_names_.claim(value.name.empty() ? "value" : value.name);
      if (value.constant) {
        model_.initializers.emplace_back(names_[id], value.constant);
        file_.constants.add(names_[id], value.constant);
      }
    }
    return names_[id];
  }

  // `captured` are the outer names of the last inputs. Types go without shapes, which may change.
  std::shared_ptr<const onnx::Model> export_body(size_t own_inputs,
                                                 std::span<const std::string> captured) {
    auto body = std::make_shared<onnx::Model>();
    const auto port = [&](const std::string& name, ValueId value) {
      return onnx::Port{name, onnx_code(graph_.values[value].dtype), {}};
    };
    for (size_t index = 0; index < graph_.inputs.size(); ++index) {
      const ValueId input = graph_.inputs[index].value;
      if (index >= own_inputs) {
        names_[input] = captured[index - own_inputs];
        continue;
      }
      body->inputs.push_back(port(name_of(input), input));
      if (index < kFirstCarried) {
        body->inputs.back().shape = output_shape({}, graph_.values[input]);
      }
    }
    std::swap(model_.nodes, body->nodes);
    for (const Node& node : graph_.nodes) {
      add_node(node);
      keep_apart_from_product(node);
    }
    for (const Port& output : graph_.outputs) {
      body->outputs.push_back(port(value_names_.claim("result"), output.value));
      model_.nodes.push_back({"Identity", {name_of(output.value)}, {body->outputs.back().name}});
    }
    std::swap(model_.nodes, body->nodes);
    return body;
  }

  // ONNX Runtime would fuse a body's dequantized matrix into its product, and then fail because the
  // codes are the outer graph's. A Flatten that changes nothing stops that.
  void keep_apart_from_product(const Node& node) {
    const std::optional<Dims>& shape = graph_.values[node.outputs[0]].shape;
    if (node.op == "DequantizeLinear" && shape && shape->size() == 2) {
      std::string& name = names_[node.outputs[0]];
      model_.nodes.push_back({"Flatten", {name}, {value_names_.claim(name)}});
      name = model_.nodes.back().outputs[0];
    }
  }

  void add_bodies(const Node& node, onnx::Node& written) {
    const size_t own = own_input_count(node);
    for (size_t index = 0; index < node.bodies.size(); ++index) {
      const char* branch = index == 0 ? "then_branch" : "else_branch";
      written.subgraphs[node.op == "If" ? branch : "body"] =
          Exporter(*node.bodies[index], file_, depth_ + 1)
              .export_body(own, std::span(written.inputs).subspan(input_offset(node, index) + own));
    }
    written.inputs.resize(input_offset(node, 0) + own);
    written.attributes.erase("carried");
  }

  // ONNX Runtime names the values of an inlined function after that function. When it then replaces
  // an If by a branch, it confuses the branch's values with those of the same names in the bodies
  // inside. So each depth of those bodies calls copies with names of their own.
  void call_function(const onnx::Function& function, onnx::Node& node) {
    node.op = depth_ > 1 ? concat(function.name, "AtDepth", depth_) : function.name;
    node.domain = function.domain;
    std::erase(node.inputs, "");
    std::erase_if(node.attributes,
                  [&](const auto& own) { return !function.defaults.contains(own.first); });
    model_.opsets[function.domain] = onnx::kFunctionVersion;
    if (std::none_of(model_.functions.begin(), model_.functions.end(),
                     [&](const onnx::Function& added) { return added.name == node.op; })) {
      model_.functions.emplace_back(function).name = node.op;
    }
  }

  // ONNX has types of its own for 4 bits. Equal bytes are stored once only if their shapes are
  // equal too.
  void add_nibbles(const Node& node) {
    const Value& packed = graph_.values[node.input(0)];
    const Value& codes = graph_.values[node.outputs[0]];
    const Shape shape = concrete(*codes.shape).value();
    const Tensor bytes(codes.dtype, {packed.constant.count()}, packed.constant.data(),
                       packed.constant.owner());
    const auto stored = file_.nibbles.find(bytes);
    std::string& name = names_[node.outputs[0]];
    if (stored && model_.nibble_shapes.at(*stored) == shape) {
      name = *stored;
      return;
    }
    name = value_names_.claim(packed.name);
    model_.initializers.emplace_back(name, bytes);
    model_.nibble_shapes[name] = shape;
    file_.nibbles.add(name, bytes);
  }

  void add_node(const Node& node) {
    if (node.op == "Unpack" && graph_.values[node.input(0)].constant &&
        unpacked_format(GraphBuilder(graph_), node).bits == 4) {
      add_nibbles(node);
      return;
    }
    onnx::Node written{node.op,
                       {},
                       {},
                       node.attributes,
                       node_names_.claim(node.name.empty() ? node.op : node.name)};
    for (const ValueId input : node.inputs) {
      // ONNX Runtime's exact mode fails on weights that share their zero points.
      const bool is_zero_point = node.op == "DequantizeLinear" && input == node.input(2);
      written.inputs.push_back(name_of(input, !is_zero_point));
    }
    for (const ValueId output : node.outputs) {
      written.outputs.push_back(name_of(output));
    }
    if (!node.bodies.empty()) {
      add_bodies(node, written);
    } else if (const onnx::OperatorFunction* own = onnx::operator_function_for(node)) {
      call_function(own->function, written);
    } else if (const size_t dot = node.op.rfind('.'); dot != std::string::npos) {
      written.domain = node.op.substr(0, dot);
      written.op = node.op.substr(dot + 1);
      model_.opsets[written.domain] = node.attributes.integer(onnx::kDomainVersion);
      written.attributes.erase(onnx::kDomainVersion);
    } else if (const Operator* op = find_operator(node.op); op != nullptr && op->fused) {
      throw ValueError(node.label(), " has no form in ONNX; write a graph before fusing it");
    }
    model_.nodes.push_back(std::move(written));
  }

  Graph graph_;
  std::vector<std::string> names_;
  File& file_;
  int depth_;
  UniqueNames& value_names_ = file_.value_names;
  UniqueNames& node_names_ = file_.node_names;
  onnx::Model& model_ = file_.model;
};

}  // namespace

int64_t write_onnx(const Graph& graph, const std::filesystem::path& path, int64_t largest_file) {
  File file;
  return onnx::serialize_model(Exporter(graph, file).export_model(), path, largest_file);
}

}  // namespace samebits
