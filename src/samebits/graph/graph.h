// A model: nodes in an order in which they can run, and the values between them.
//
// Standard operators have the form of ONNX opset 21, whichever opset the file used. Names are
// labels for people; nothing depends on them, and they need not be unique.
#pragma once
#include <deque>
#include <memory>
#include <optional>

#include "samebits/formats/qtensor.h"
#include "samebits/graph/attributes.h"
#include "samebits/graph/dim.h"

namespace samebits {

using ValueId = int32_t;
// An optional input that is left out.
inline constexpr ValueId kNoValue = -1;
// Integer tensors up to this size have their elements followed symbolically: shapes are such.
inline constexpr int64_t kMostTrackedElements = 32;

// What is known about a value without running the model.
struct ValueInfo {
  static ValueInfo of_constant(Tensor tensor);
  static ValueInfo of_shape(DType dtype, const Shape& shape) {
    return {dtype, dims_of(shape), {}, {}};
  }

  static ValueInfo of_weight(std::shared_ptr<const QTensor> weight, bool is_transposed = false);
  bool is_fixed() const { return constant || weight; }

  DType dtype = DType::kFloat32;
  std::optional<Dims> shape;
  // For a small integer or bool tensor of at most one axis.
  std::optional<Dims> elements;
  Tensor constant;
  // A float32 constant may have this instead, and so stay as small as it is stored. Its elements
  // are what dequantizing gives, transposed if `is_transposed`. See nodes/weights.h.
  std::shared_ptr<const QTensor> weight = {};
  bool is_transposed = false;
};

struct Value : ValueInfo {
  std::string name;
};

struct Graph;

struct Node {
  ValueId input(size_t index) const { return index < inputs.size() ? inputs[index] : kNoValue; }
  // For messages: the operator and the name.
  std::string label() const;

  std::string op;
  std::string name;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  Attributes attributes;
  // The branches of an If, or the body of a Loop; see nodes/control_flow.h.
  std::vector<std::shared_ptr<const Graph>> bodies = {};
};

// An axis as a file declares it: a size, a name, or neither.
using DeclaredDim = std::variant<std::monostate, int64_t, std::string>;

// An input or output of the model.
struct Port {
  std::string name;
  ValueId value = kNoValue;
  std::optional<std::vector<DeclaredDim>> declared;
};

struct Graph {
  ValueId add_value(ValueInfo info, std::string name = "");
  // How many node inputs and model outputs each value feeds.
  std::vector<int> count_uses() const;
  // Removes the nodes, and frees the constants, that no output depends on.
  void remove_unused();

  // A deque, so that a reference to a value survives the addition of others.
  std::deque<Value> values;
  std::vector<Node> nodes;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<std::pair<std::string, std::string>> metadata;
};

}  // namespace samebits
