// Graph, which is read from a file or built node by node.
//
// In Python a Graph is a LoadedModel, and a value of one is its number. A function that takes a
// Graph leaves it empty, so that each weight can be freed as soon as it has been packed or
// quantized.
#include "bindings.h"
#include "samebits/base/scalar_math.h"
#include "samebits/nodes/builder.h"
#include "samebits/onnx/external_data.h"
#include "samebits/onnx/onnx.h"

namespace samebits {

namespace {

using namespace nb::literals;
using Declared = std::vector<DeclaredDim>;

nb::object declared_shape(const Port& port) {
  if (!port.declared) {
    return nb::none();
  }
  nb::list shape;
  for (const DeclaredDim& dim : *port.declared) {
    const auto* name = std::get_if<std::string>(&dim);
    shape.append(name != nullptr ? text(*name) : nb::cast(dim));
  }
  return nb::tuple(shape);
}

DType dtype_named(std::string_view name) {
  for (int index = 0; index <= static_cast<int>(DType::kBool); ++index) {
    if (name_of(static_cast<DType>(index)) == name) {
      return static_cast<DType>(index);
    }
  }
  throw TypeError("there is no dtype '", name, "'");
}

ValueId add_input(LoadedModel& model, const std::string& name, std::string_view dtype,
                  const std::vector<std::variant<int64_t, std::string>>& sizes) {
  Dims shape;
  Declared declared;
  for (const auto& size : sizes) {
    const auto* symbol = std::get_if<std::string>(&size);
    shape.push_back(symbol != nullptr ? Dim::named(*symbol) : Dim(std::get<int64_t>(size)));
    std::visit([&](const auto& given) { declared.emplace_back(given); }, size);
  }
  const ValueId value = model.graph.add_value({dtype_named(dtype), shape, {}, {}}, name);
  model.graph.inputs.push_back({name, value, declared});
  return value;
}

void add_output(LoadedModel& model, const std::string& name, ValueId value,
                const std::optional<Declared>& declared) {
  model.graph.outputs.push_back({name, value, declared});
}

// Leaves the graph one output, and of that the first token. False unless it has three axes.
bool keep_first_token(LoadedModel& model, const std::string& name) {
  Graph& graph = model.graph;
  GraphBuilder builder(graph);
  const auto port = std::ranges::find(graph.outputs, name, &Port::name);
  if (port == graph.outputs.end() || builder.rank(port->value) != 3) {
    return false;
  }
  graph.outputs = {
      {name,
       builder.emit("Gather", {port->value, builder.integers({0})}, {{"axis", int64_t{1}}}),
       {}}};
  return true;
}

ValueId add_constant(LoadedModel& model, const Tensor& tensor, const std::string& name) {
  return GraphBuilder(model.graph).constant(tensor.clone(), name);
}

ValueId add_weight(LoadedModel& model, const QTensor& stored, const std::string& name,
                   bool is_transposed) {
  return GraphBuilder(model.graph)
      .weight(std::make_shared<const QTensor>(stored), name, is_transposed);
}

// The new value shares the weight, so that a tied table is held and stored once.
ValueId add_transposed(LoadedModel& model, ValueId weight) {
  const Value& value = model.graph.values.at(weight);
  return GraphBuilder(model.graph).weight(value.weight, value.name, !value.is_transposed);
}

std::vector<ValueId> add_node(LoadedModel& model, const std::string& op,
                              const std::vector<ValueId>& inputs,
                              const std::map<std::string, Attribute>& attributes,
                              const std::string& name, size_t outputs) {
  return GraphBuilder(model.graph)
      .emit({op, name, inputs, {}, Attributes(attributes.begin(), attributes.end())}, outputs);
}

// A size that is not a number is None.
std::vector<std::optional<int64_t>> known_shape(const LoadedModel& model, ValueId value) {
  const std::optional<Dims>& shape = model.graph.values.at(value).shape;
  if (!shape) {
    throw ValueError("the value's number of axes is not known");
  }
  std::vector<std::optional<int64_t>> sizes;
  for (const Dim& dim : *shape) {
    sizes.push_back(dim.is_constant() ? std::optional(dim.value()) : std::nullopt);
  }
  return sizes;
}

// As bytes, since a file's name need not be UTF-8.
std::vector<nb::bytes> external_locations_of(const std::filesystem::path& model) {
  std::vector<nb::bytes> locations;
  for (const std::string& location : onnx::external_locations(model)) {
    locations.emplace_back(location.data(), location.size());
  }
  return locations;
}

}  // namespace

DescribedPorts describe_ports(const Graph& graph, const std::vector<Port>& ports) {
  nb::list described;
  for (const Port& port : ports) {
    described.append(nb::make_tuple(text(port.name), name_of(graph.values[port.value].dtype),
                                    declared_shape(port)));
  }
  return described;
}

void bind_graphs(nb::module_& module) {
  nb::class_<LoadedModel>(module, "Graph")
      .def(nb::init<>())
      .def_static(
          "read", [](const std::filesystem::path& path) { return read_onnx(path); }, Released())
      .def(
          "write",
          [](const LoadedModel& model, const std::filesystem::path& path) {
            return write_onnx(model.graph, path);
          },
          Released())
      .def("keep_first_token", keep_first_token)
      .def_rw("stored_bytes", &LoadedModel::stored_bytes)
      .def("inputs", [](LoadedModel& own) { return describe_ports(own.graph, own.graph.inputs); })
      .def("outputs", [](LoadedModel& own) { return describe_ports(own.graph, own.graph.outputs); })
      .def("add_input", add_input, "name"_a, "dtype"_a, "shape"_a)
      .def("add_output", add_output, "name"_a, "value"_a, "shape"_a)
      .def("add_constant", add_constant, "array"_a, "name"_a = "")
      .def("add_weight", add_weight, "stored"_a, "name"_a, "is_transposed"_a = false)
      .def("add_transposed", add_transposed)
      .def("add_node", add_node, "op"_a, "inputs"_a, "attributes"_a, "name"_a = "", "outputs"_a = 1)
      .def("shape", known_shape);

  module.def("external_locations", external_locations_of);
  module.def("portable_log", portable_log);
  module.def("portable_pow", portable_pow);
}

}  // namespace samebits
