// From a file's bytes to onnx::Model.

#include "samebits/base/limits.h"
#include "samebits/files/wire.h"
#include "samebits/onnx/graph_budget.h"
#include "samebits/onnx/model.h"
#include "samebits/onnx/tensor_reader.h"

namespace samebits::onnx {
namespace {

std::string domain_of(std::string_view message, uint64_t number) {
  const std::string domain = text_of(message, number);
  return domain == "ai.onnx" ? "" : domain;
}

Opsets opsets_of(std::string_view message, uint64_t number) {
  Opsets opsets;
  for_fields(message, number, [&](const WireField& field) {
    opsets[domain_of(field.view(), PairField::kKey)] = integer_of(field.view(), PairField::kValue);
  });
  return opsets;
}

DeclaredDim parse_dim(std::string_view message) {
  DeclaredDim dim;
  for_each_field(message, [&](const WireField& field) {
    // Some converters write -1 or "?" for an axis of any size.
    if (field.number == PortField::kDimValue && field.integer() >= 0) {
      dim = field.integer();
    } else if (field.number == PortField::kDimName && !field.view().empty() &&
               field.view() != "?") {
      dim = field.text();
    }
  });
  return dim;
}

Port parse_port(std::string_view message) {
  Port port{text_of(message, PortField::kName), 0, {}};
  const std::string tensor_type =
      text_of(text_of(message, PortField::kType), PortField::kTensorType);
  port.element_type = integer_of(tensor_type, PortField::kElementType);
  for_fields(tensor_type, PortField::kShape, [&](const WireField& shape) {
    port.shape.emplace();
    for_fields(shape.view(), PortField::kDim, [&](const WireField& dim) {
      if (port.shape->size() == kMaxRank) {
        throw ValueError("'", port.name, "' has more than ", kMaxRank,
                         " axes, which is the most allowed");
      }
      port.shape->push_back(parse_dim(dim.view()));
    });
  });
  return port;
}

std::vector<float> parse_floats(std::string_view message) {
  std::string bytes;
  for_fields(message, AttributeField::kFloats,
             [&](const WireField& field) { field.append_fixed(bytes); });
  std::vector<float> values(bytes.size() / sizeof(float));
  std::copy_n(bytes.data(), values.size() * sizeof(float), reinterpret_cast<char*>(values.data()));
  return values;
}

class Parser {
 public:
  Parser(const std::filesystem::path& path, const std::shared_ptr<MappedFile>& file)
      : tensors_(path, file) {}

  Model parse(std::string_view bytes) {
    bool has_graph = false;
    for_each_field(bytes, [&](const WireField& field) {
      budget_.spend(sizeof(Function));
      if (field.number == ModelField::kGraph) {
        parse_graph(field.view(), model_);
        has_graph = true;
      } else if (field.number == ModelField::kFunction) {
        model_.functions.push_back(parse_function(field.view()));
      } else if (field.number == ModelField::kMetadata) {
        model_.metadata.emplace_back(text_of(field.view(), PairField::kKey),
                                     text_of(field.view(), PairField::kValue));
      }
    });
    model_.opsets = opsets_of(bytes, ModelField::kOpsetImport);
    if (!has_graph || model_.opsets.empty()) {
      throw ModelError("it has no ", has_graph ? "opset" : "graph");
    }
    model_.stored_bytes = std::ssize(bytes) + tensors_.external_bytes();
    return std::move(model_);
  }

 private:
  std::vector<std::string> texts_of(std::string_view message, uint64_t number) {
    std::vector<std::string> texts;
    for_fields(message, number, [&](const WireField& field) {
      budget_.spend(sizeof(std::string));
      texts.push_back(field.text());
    });
    return texts;
  }

  std::pair<std::string, Tensor> parse_tensor(
      std::string_view message, std::map<std::string, Shape>* nibble_shapes = nullptr) {
    try {
      return tensors_.read(message, nibble_shapes);
    } catch (const TypeError& error) {
      model_.unsupported_tensors.emplace_back(error.what());
      return {};
    }
  }

  // A kind that no supported operator reads gives nothing. A list of words gives them as one text.
  std::optional<Attribute> parse_attribute_value(std::string_view message) {
    std::optional<Attribute> value;
    switch (integer_of(message, AttributeField::kType)) {
      case AttributeType::kInt:
        return integer_of(message, AttributeField::kInt);
      case AttributeType::kString:
        return text_of(message, AttributeField::kString);
      case AttributeType::kStrings:
        return texts_of(message, AttributeField::kStrings);
      case AttributeType::kFloats:
        return parse_floats(message);
      case AttributeType::kFloat:
        value = 0.0F;
        for_fields(message, AttributeField::kFloat,
                   [&](const WireField& field) { value = field.real(); });
        return value;
      case AttributeType::kInts:
        value = Ints{};
        for_fields(message, AttributeField::kInts, [&](const WireField& field) {
          budget_.spend(std::max<size_t>(field.payload.size(), 1) * sizeof(int64_t));
          field.append_integers(std::get<Ints>(*value));
        });
        return value;
      case AttributeType::kTensor:
        for_fields(message, AttributeField::kTensor, [&](const WireField& field) {
          if (const Tensor tensor = parse_tensor(field.view()).second) {
            value = tensor;
          }
        });
        return value;
      default:
        return value;
    }
  }

  void parse_attribute(std::string_view message, Attributes& into) {
    if (std::optional<Attribute> value = parse_attribute_value(message)) {
      into[text_of(message, AttributeField::kName)] = std::move(*value);
    }
  }

  std::shared_ptr<const Model> parse_subgraph(std::string_view attribute) {
    if (++depth_ > kDeepestNesting) {
      throw ValueError("its subgraphs are nested more than ", kDeepestNesting, " deep");
    }
    auto subgraph = std::make_shared<Model>();
    for_fields(attribute, AttributeField::kGraph,
               [&](const WireField& field) { parse_graph(field.view(), *subgraph); });
    --depth_;
    return subgraph;
  }

  Node parse_node(std::string_view message) {
    Node node{text_of(message, NodeField::kOpType), texts_of(message, NodeField::kInput),
              texts_of(message, NodeField::kOutput)};
    node.name = text_of(message, NodeField::kName);
    node.domain = domain_of(message, NodeField::kDomain);
    node.overload = text_of(message, NodeField::kOverload);
    for_fields(message, NodeField::kAttribute, [&](const WireField& field) {
      budget_.spend(sizeof(Model));
      const std::string reference = text_of(field.view(), AttributeField::kReference);
      if (reference.empty() &&
          integer_of(field.view(), AttributeField::kType) == AttributeType::kGraph) {
        node.subgraphs[text_of(field.view(), AttributeField::kName)] = parse_subgraph(field.view());
      } else if (reference.empty()) {
        parse_attribute(field.view(), node.attributes);
      } else {
        node.references[text_of(field.view(), AttributeField::kName)] = reference;
      }
    });
    budget_.spend_on(node);
    return node;
  }

  Function parse_function(std::string_view message) {
    Function function{
        text_of(message, FunctionField::kName),          domain_of(message, FunctionField::kDomain),
        texts_of(message, FunctionField::kInput),        texts_of(message, FunctionField::kOutput),
        opsets_of(message, FunctionField::kOpsetImport), {}};
    function.overload = text_of(message, FunctionField::kOverload);
    for_fields(message, FunctionField::kNode,
               [&](const WireField& field) { function.nodes.push_back(parse_node(field.view())); });
    for_fields(message, FunctionField::kDefault,
               [&](const WireField& field) { parse_attribute(field.view(), function.defaults); });
    return function;
  }

  void check_is_tensor(std::string_view input) {
    // TypeProto's other fields.
    static const std::map<uint64_t, const char*> kinds{
        {4, "a sequence"}, {5, "a map"}, {8, "a sparse tensor"}, {9, "an optional"}};
    for_each_field(text_of(input, PortField::kType), [&](const WireField& field) {
      if (const auto kind = kinds.find(field.number); kind != kinds.end()) {
        model_.unsupported_tensors.push_back(concat("the input '", text_of(input, PortField::kName),
                                                    "' is ", kind->second,
                                                    "; only plain tensors are supported"));
      }
    });
  }

  void parse_graph(std::string_view message, Model& graph) {
    for_each_field(message, [&](const WireField& field) {
      budget_.spend(sizeof(Value));
      switch (field.number) {
        case GraphField::kNode:
          return graph.nodes.push_back(parse_node(field.view()));
        case GraphField::kInitializer:
          return graph.initializers.push_back(parse_tensor(field.view(), &graph.nibble_shapes));
        case GraphField::kInput:
          if (&graph == &model_) {  // a subgraph's inputs come from operators, which are checked
            check_is_tensor(field.view());
          }
          return graph.inputs.push_back(parse_port(field.view()));
        case GraphField::kOutput:
          return graph.outputs.push_back(parse_port(field.view()));
        case GraphField::kSparseInitializer:
          model_.unsupported_tensors.emplace_back("sparse tensors are not supported");
          return;
        default:
          return;
      }
    });
  }

  TensorReader tensors_;
  Model model_;
  GraphBudget budget_;
  int depth_ = 0;
};

// Files that people often hold when they think that they hold a model.
void refuse_lookalikes(std::string_view bytes) {
  if (bytes.empty()) {
    throw ModelError("the file is empty");
  }
  if (bytes.starts_with("version https://git-lfs")) {
    throw ModelError(
        "it is a Git LFS pointer, not the model itself; run 'git lfs pull' in its repository");
  }
  if (bytes.starts_with("PK\x03\x04")) {
    throw ModelError(
        "it is a zip archive, such as a PyTorch checkpoint, not an ONNX file; export it to ONNX "
        "first");
  }
}

}  // namespace

Model parse_model(const std::filesystem::path& path) {
  const auto file = std::make_shared<MappedFile>(path);
  refuse_lookalikes(file->bytes());
  if (std::ssize(file->bytes()) > kLargestFile) {
    throw ModelError("it has ", file->bytes().size(), " bytes, and an ONNX file has at most ",
                     kLargestFile, "; larger weights go in external data");
  }
  try {
    return Parser(path, file).parse(file->bytes());
  } catch (const ModelError& error) {
    const bool starts_well = file->bytes().front() == ModelField::kIrVersion << 3;
    throw ModelError(starts_well ? "the file is truncated or damaged" : "it is not an ONNX file",
                     " (", error.what(), ")");
  }
}

}  // namespace samebits::onnx
