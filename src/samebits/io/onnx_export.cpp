// From Graph to onnx::Model: gives everything a unique name, and calls functions for fused nodes.
#include <set>

#include "samebits/io/functions.h"
#include "samebits/io/onnx.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/operator.h"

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

class Exporter {
 public:
  explicit Exporter(const Graph& graph) : graph_(graph), names_(graph.values.size()) {}

  onnx::Model export_model() {
    model_.opsets[""] = onnx::kWrittenOpset;
    model_.metadata = graph_.metadata;
    for (const Port& input : graph_.inputs) {
      names_[input.value] = value_names_.claim(input.name);
      model_.inputs.push_back(
          {input.name, onnx_code(graph_.values[input.value].dtype), input.declared});
    }
    for (const Port& output : graph_.outputs) {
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
  std::string name_of(ValueId id) {
    if (id == kNoValue) {
      return "";
    }
    if (names_[id].empty()) {
      const Value& value = graph_.values[id];
      names_[id] = value_names_.claim(value.name.empty() ? "value" : value.name);
      if (value.constant) {
        model_.initializers.emplace_back(names_[id], value.constant);
      }
    }
    return names_[id];
  }

  void call_function(const onnx::Function& function, onnx::Node& node) {
    node.op = function.name;
    node.domain = function.domain;
    node.inputs.resize(function.inputs.size());
    node.attributes.clear();
    model_.opsets[function.domain] = onnx::kFunctionVersion;
    if (std::none_of(model_.functions.begin(), model_.functions.end(),
                     [&](const onnx::Function& added) { return added.name == function.name; })) {
      model_.functions.push_back(function);
    }
  }

  static bool is_plain_int8_linear(const Node& node) {
    if (node.op != "Linear" || node.outputs.size() != 1) {
      return false;
    }
    const LinearLayer layer = layers_of(node).front();
    return layer.scale != kNoValue && layer.bias == kNoValue && layer.residual == kNoValue &&
           layer.activation == Unary::kIdentity;
  }

  void add_node(const Node& node) {
    onnx::Node written{node.op,
                       {},
                       {},
                       node.attributes,
                       node_names_.claim(node.name.empty() ? node.op : node.name)};
    for (const ValueId input : node.inputs) {
      written.inputs.push_back(name_of(input));
    }
    for (const ValueId output : node.outputs) {
      written.outputs.push_back(name_of(output));
    }
    if (is_plain_int8_linear(node)) {
      call_function(onnx::dynamic_linear_function(scaling_of(node)), written);
    } else if (node.op == "QuantizeSamples") {
      call_function(onnx::quantize_samples_function(scaling_of(node)), written);
    } else if (node.op == "Embedding") {
      call_function(onnx::embedding_function(), written);
    } else if (operator_of(node).fused) {
      throw ValueError(node.label(), " has no form in ONNX; write a graph before fusing it");
    }
    model_.nodes.push_back(std::move(written));
  }

  const Graph& graph_;
  std::vector<std::string> names_;
  UniqueNames value_names_;
  UniqueNames node_names_;
  onnx::Model model_;
};

}  // namespace

int64_t write_onnx(const Graph& graph, const std::filesystem::path& path, int64_t largest_file) {
  return onnx::serialize_model(Exporter(graph).export_model(), path, largest_file);
}

}  // namespace samebits
