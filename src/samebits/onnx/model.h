// An ONNX file as it is written, with values named by strings, and the numbers of its fields.
#pragma once
#include <filesystem>
#include <functional>

#include "samebits/graph/graph.h"

namespace samebits::onnx {

inline constexpr int64_t kOldestOpset = 1;
inline constexpr int64_t kNewestOpset = 29;
inline constexpr int64_t kWrittenOpset = 21;
inline constexpr int64_t kWrittenIrVersion = 10;
// In a Graph, a kept node of another domain is named "domain.Operator", and has this attribute.
inline constexpr const char* kDomainVersion = "samebits.domain_version";

// From onnx.proto.
inline constexpr int64_t kUInt4 = 21;
inline constexpr int64_t kInt4 = 22;
struct ModelField {
  enum : uint8_t {
    kIrVersion = 1,
    kProducerName = 2,
    kGraph = 7,
    kOpsetImport = 8,
    kMetadata = 14,
    kFunction = 25
  };
};
struct GraphField {
  enum : uint8_t {
    kNode = 1,
    kName = 2,
    kInitializer = 5,
    kInput = 11,
    kOutput = 12,
    kSparseInitializer = 15
  };
};
struct NodeField {
  enum : uint8_t {
    kInput = 1,
    kOutput = 2,
    kName = 3,
    kOpType = 4,
    kAttribute = 5,
    kDomain = 7,
    kOverload = 8
  };
};
struct AttributeField {
  enum : uint8_t {
    kName = 1,
    kFloat = 2,
    kInt = 3,
    kString = 4,
    kTensor = 5,
    kGraph = 6,
    kFloats = 7,
    kInts = 8,
    kStrings = 9,
    kType = 20,
    kReference = 21
  };
};
struct AttributeType {
  enum : uint8_t {
    kFloat = 1,
    kInt = 2,
    kString = 3,
    kTensor = 4,
    kGraph = 5,
    kFloats = 6,
    kInts = 7,
    kStrings = 8
  };
};
struct TensorField {
  enum : uint8_t {
    kDims = 1,
    kDataType = 2,
    kFloatData = 4,
    kInt32Data = 5,
    kInt64Data = 7,
    kName = 8,
    kRawData = 9,
    kDoubleData = 10,
    kUInt64Data = 11,
    kExternalData = 13,
    kDataLocation = 14
  };
};
struct FunctionField {
  enum : uint8_t {
    kName = 1,
    kInput = 4,
    kOutput = 5,
    kNode = 7,
    kOpsetImport = 9,
    kDomain = 10,
    kDefault = 11,
    kOverload = 13
  };
};
// ValueInfoProto, and the messages inside it down to a dimension.
struct PortField {
  enum : uint8_t {
    kName = 1,
    kType = 2,
    kTensorType = 1,
    kElementType = 1,
    kShape = 2,
    kDim = 1,
    kDimValue = 1,
    kDimName = 2
  };
};
// StringStringEntryProto, and OperatorSetIdProto with its domain and version.
struct PairField {
  enum : uint8_t { kKey = 1, kValue = 2 };
};

// Version by domain. The standard domain is "".
using Opsets = std::map<std::string, int64_t>;

struct Model;

struct Node {
  std::string op;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Attributes attributes = {};
  std::string name = {};
  std::string domain = {};
  std::string overload = {};
  // In a function: the attributes that are taken from the caller, and under which name.
  std::map<std::string, std::string> references = {};
  // By attribute. Each has only nodes, initializers, inputs and outputs.
  std::map<std::string, std::shared_ptr<const Model>> subgraphs = {};
};

struct Function {
  std::string name;
  std::string domain;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Opsets opsets;
  std::vector<Node> nodes;
  std::string overload = {};
  Attributes defaults = {};
};

struct Port {
  std::string name;
  int64_t element_type = 0;
  std::optional<std::vector<DeclaredDim>> shape;
};

struct Model {
  Opsets opsets;
  std::vector<Node> nodes;
  std::vector<std::pair<std::string, Tensor>> initializers;
  // The shapes of the initializers that are INT4 or UINT4. Their tensors hold the packed bytes.
  std::map<std::string, Shape> nibble_shapes;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Function> functions;
  std::vector<std::pair<std::string, std::string>> metadata;
  // Why tensors could not be read. Missing operators explain more, so they are reported first.
  std::vector<std::string> unsupported_tensors;
  // The size of the file and of its external data.
  int64_t stored_bytes = 0;
};

// Large tensors point into the mapped file.
Model parse_model(const std::filesystem::path& path);

// Protobuf cannot read a larger message.
inline constexpr int64_t kLargestFile = INT32_MAX;

// Past `largest_file`, weights go to a file beside it whose name ends in .data. Returns the number
// of bytes written.
int64_t serialize_model(const Model& model, const std::filesystem::path& path,
                        int64_t largest_file);

}  // namespace samebits::onnx
