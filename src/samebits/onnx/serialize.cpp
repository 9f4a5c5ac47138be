// From onnx::Model to a file. The bytes depend on the model alone: no time, version or path.
#include "samebits/base/checked.h"
#include "samebits/files/file.h"
#include "samebits/files/wire.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/onnx/model.h"

namespace samebits::onnx {
namespace {

// Small tensors stay inline, where other tools' shape inference needs them.
constexpr int64_t kSmallestExternalBytes = 1024;
// onnx.proto asks for offsets that can be mapped.
constexpr int64_t kExternalAlignment = 4096;

std::string_view bytes_of(const Tensor& tensor) {
  return {tensor.data<char>(), static_cast<size_t>(tensor.bytes())};
}

WireWriter pair(std::string_view key, std::string_view value) {
  return WireWriter().text(PairField::kKey, key).text(PairField::kValue, value);
}

class ExternalData {
 public:
  explicit ExternalData(const std::filesystem::path& model_path)
      : location_(model_path.filename().string() + ".data"),
        file_(model_path.parent_path() / location_) {}

  void append(const Tensor& tensor, WireWriter& message) {
    const int64_t offset = round_up(size_, kExternalAlignment);
    file_.write(std::string(offset - size_, '\0'));
    file_.write(bytes_of(tensor));
    size_ = offset + tensor.bytes();
    message.message(TensorField::kExternalData, pair("location", location_));
    message.message(TensorField::kExternalData, pair("offset", std::to_string(offset)));
    message.message(TensorField::kExternalData, pair("length", std::to_string(tensor.bytes())));
    message.integer(TensorField::kDataLocation, 1);
  }

  int64_t commit() {
    file_.commit();
    return size_;
  }

 private:
  std::string location_;
  AtomicFile file_;
  int64_t size_ = 0;
};

WireWriter tensor_message(std::string_view name, const Tensor& tensor, ExternalData* external,
                          const Shape* nibble_shape = nullptr) {
  const int64_t nibble_type = tensor.dtype() == DType::kInt8 ? kInt4 : kUInt4;
  WireWriter message;
  for (const int64_t size : nibble_shape != nullptr ? *nibble_shape : tensor.shape()) {
    message.integer(TensorField::kDims, size);
  }
  message
      .integer(TensorField::kDataType,
               nibble_shape != nullptr ? nibble_type : onnx_code(tensor.dtype()))
      .text(TensorField::kName, name);
  if (external != nullptr && tensor.bytes() >= kSmallestExternalBytes) {
    external->append(tensor, message);
  } else if (tensor.bytes() < kSmallestExternalBytes) {
    message.text(TensorField::kRawData, bytes_of(tensor));
  } else {
    message.borrowed(TensorField::kRawData, bytes_of(tensor));
  }
  return message;
}

void add_texts(WireWriter& message, int number, const std::vector<std::string>& texts) {
  for (const std::string& text : texts) {
    message.text(number, text);
  }
}

// In AttributeProto's numbers, for each alternative of Attribute.
constexpr std::array kAttributeTypes{
    AttributeType::kInt,    AttributeType::kFloat,  AttributeType::kString, AttributeType::kInts,
    AttributeType::kFloats, AttributeType::kTensor, AttributeType::kStrings};

WireWriter attribute_message(std::string_view name, const Attribute& value) {
  WireWriter message;
  message.text(AttributeField::kName, name);
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    message.integer(AttributeField::kInt, *integer);
  } else if (const auto* real = std::get_if<float>(&value)) {
    message.real(AttributeField::kFloat, *real);
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    message.text(AttributeField::kString, *text);
  } else if (const auto* tensor = std::get_if<Tensor>(&value)) {
    message.message(AttributeField::kTensor, tensor_message("", *tensor, nullptr));
  } else if (const auto* texts = std::get_if<Texts>(&value)) {
    add_texts(message, AttributeField::kStrings, *texts);
  } else if (const auto* integers = std::get_if<Ints>(&value)) {
    for (const int64_t item : *integers) {
      message.integer(AttributeField::kInts, item);
    }
  } else {
    for (const float item : std::get<std::vector<float>>(value)) {
      message.real(AttributeField::kFloats, item);
    }
  }
  return message.integer(AttributeField::kType, kAttributeTypes.at(value.index()));
}

void add_opsets(WireWriter& message, int number, const Opsets& opsets) {
  for (const auto& [domain, version] : opsets) {
    message.message(number,
                    WireWriter().text(PairField::kKey, domain).integer(PairField::kValue, version));
  }
}

WireWriter graph_message(const Model& model, ExternalData* external);

// `arguments` are the attributes of the function that the nodes are in.
void add_nodes(WireWriter& parent, int number, const std::vector<Node>& nodes,
               const Attributes& arguments = {}) {
  for (const Node& node : nodes) {
    WireWriter message;
    add_texts(message, NodeField::kInput, node.inputs);
    add_texts(message, NodeField::kOutput, node.outputs);
    message.text(NodeField::kName, node.name).text(NodeField::kOpType, node.op);
    for (const auto& [name, value] : node.attributes) {
      message.message(NodeField::kAttribute, attribute_message(name, value));
    }
    for (const auto& [name, argument] : node.references) {
      message.message(
          NodeField::kAttribute,
          WireWriter()
              .text(AttributeField::kName, name)
              .text(AttributeField::kReference, argument)
              .integer(AttributeField::kType, kAttributeTypes.at(arguments.at(argument).index())));
    }
    for (const auto& [name, subgraph] : node.subgraphs) {
      message.message(NodeField::kAttribute,
                      WireWriter()
                          .text(AttributeField::kName, name)
                          .message(AttributeField::kGraph, graph_message(*subgraph, nullptr))
                          .integer(AttributeField::kType, AttributeType::kGraph));
    }
    parent.message(number, message.text(NodeField::kDomain, node.domain));
  }
}

WireWriter port_message(const Port& port) {
  WireWriter tensor_type;
  tensor_type.integer(PortField::kElementType, port.element_type);
  if (port.shape) {
    WireWriter shape;
    for (const DeclaredDim& dim : *port.shape) {
      WireWriter message;
      if (const auto* size = std::get_if<int64_t>(&dim)) {
        message.integer(PortField::kDimValue, *size);
      } else if (const auto* name = std::get_if<std::string>(&dim)) {
        message.text(PortField::kDimName, *name);
      }
      shape.message(PortField::kDim, message);
    }
    tensor_type.message(PortField::kShape, shape);
  }
  return WireWriter()
      .text(PortField::kName, port.name)
      .message(PortField::kType, WireWriter().message(PortField::kTensorType, tensor_type));
}

WireWriter graph_message(const Model& model, ExternalData* external) {
  WireWriter graph;
  add_nodes(graph, GraphField::kNode, model.nodes);
  graph.text(GraphField::kName, "main");
  for (const auto& [name, tensor] : model.initializers) {
    const auto packed = model.nibble_shapes.find(name);
    graph.message(GraphField::kInitializer,
                  tensor_message(name, tensor, external,
                                 packed != model.nibble_shapes.end() ? &packed->second : nullptr));
  }
  for (const Port& input : model.inputs) {
    graph.message(GraphField::kInput, port_message(input));
  }
  for (const Port& output : model.outputs) {
    graph.message(GraphField::kOutput, port_message(output));
  }
  return graph;
}

WireWriter function_message(const Function& function) {
  WireWriter message;
  message.text(FunctionField::kName, function.name);
  add_texts(message, FunctionField::kInput, function.inputs);
  add_texts(message, FunctionField::kOutput, function.outputs);
  add_nodes(message, FunctionField::kNode, function.nodes, function.defaults);
  for (const auto& [name, value] : function.defaults) {
    message.message(FunctionField::kDefault, attribute_message(name, value));
  }
  add_opsets(message, FunctionField::kOpsetImport, function.opsets);
  return message.text(FunctionField::kDomain, function.domain);
}

WireWriter model_message(const Model& model, ExternalData* external) {
  WireWriter message;
  message.integer(ModelField::kIrVersion, kWrittenIrVersion)
      .text(ModelField::kProducerName, "samebits");
  message.message(ModelField::kGraph, graph_message(model, external));
  add_opsets(message, ModelField::kOpsetImport, model.opsets);
  for (const auto& [key, value] : model.metadata) {
    message.message(ModelField::kMetadata, pair(key, value));
  }
  for (const Function& function : model.functions) {
    message.message(ModelField::kFunction, function_message(function));
  }
  return message;
}

}  // namespace

int64_t serialize_model(const Model& model, const std::filesystem::path& path,
                        int64_t largest_file) {
  AtomicFile file(path);
  std::optional<ExternalData> external;
  WireWriter message = model_message(model, nullptr);
  if (message.size() > largest_file) {
    message = model_message(model, &external.emplace(path));
  }
  for (const std::string_view piece : message.pieces()) {
    file.write(piece);
  }
  // Both files are whole on the disk before either replaces an old one.
  file.flush();
  const int64_t external_bytes = external ? external->commit() : 0;
  file.commit();
  return message.size() + external_bytes;
}

}  // namespace samebits::onnx
