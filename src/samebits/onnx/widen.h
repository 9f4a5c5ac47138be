// A model of 16-bit floats is computed in float32; only its inputs and outputs keep their types.
#pragma once
#include "samebits/onnx/lift.h"

namespace samebits {

class Widener {
 public:
  explicit Widener(bool is_enabled) : is_enabled_(is_enabled) {}

  // An input or an initializer: in float32 if it is of 16-bit floats, else itself.
  ValueId source(GraphBuilder& graph, ValueId value);
  // The same for what a node gives.
  ValueId result(GraphBuilder& graph, const Node& node, ValueId value);
  // An output as the model declares it, by ONNX's code.
  ValueId output(GraphBuilder& graph, ValueId value, int64_t declared) const;
  void adjust_cast(Node& node) const;

 private:
  // In a model of 16-bit floats, a cast to them only returns to the working precision, and one to
  // float64 only leaves it, as in PyTorch's layer norm. Any other model's casts mean what they say.
  bool is_replaced(DType dtype) const;

  bool is_enabled_;
  bool has_narrow_source_ = false;
  bool has_float64_source_ = false;
};

}  // namespace samebits
