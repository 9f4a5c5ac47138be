#include "samebits/onnx/widen.h"

#include "samebits/nodes/onnx_dtype.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

bool is_narrow(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

// The floating dtype other than float32 that has this code of ONNX's.
std::optional<DType> other_float(int64_t code) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    if (onnx_code(dtype) == code) {
      return dtype;
    }
  }
  return std::nullopt;
}

ValueId in_float32(GraphBuilder& graph, ValueId value) {
  if (!graph[value].constant) {
    return cast_to(graph, value, DType::kFloat32);
  }
  // A matrix or a filter stays as small as it is, until some node needs it in float32.
  if (graph.rank(value) >= 2 && is_narrow(graph[value].dtype) &&
      graph[value].constant.count() > 0) {
    return graph.weight(std::make_shared<QTensor>(QTensor::of_floats(graph[value].constant)),
                        graph[value].name);
  }
  ThreadPool caller(1);
  return graph.constant(cast(caller, graph[value].constant, DType::kFloat32), graph[value].name);
}

}  // namespace

bool Widener::is_replaced(DType dtype) const {
  return has_narrow_source_ &&
         (is_narrow(dtype) || (dtype == DType::kFloat64 && !has_float64_source_));
}

ValueId Widener::source(GraphBuilder& graph, ValueId value) {
  const DType dtype = graph[value].dtype;
  has_narrow_source_ = has_narrow_source_ || is_narrow(dtype);
  has_float64_source_ = has_float64_source_ || dtype == DType::kFloat64;
  return is_enabled_ && is_narrow(dtype) ? in_float32(graph, value) : value;
}

ValueId Widener::result(GraphBuilder& graph, const Node& node, ValueId value) {
  const DType dtype = graph[value].dtype;
  has_narrow_source_ = has_narrow_source_ || (is_narrow(dtype) && node.op == "Constant");
  has_float64_source_ = has_float64_source_ || (dtype == DType::kFloat64 && !has_narrow_source_);
  return is_narrow(dtype) || is_replaced(dtype) ? in_float32(graph, value) : value;
}

ValueId Widener::output(GraphBuilder& graph, ValueId value, int64_t declared) const {
  const std::optional<DType> dtype = other_float(declared);
  const bool was_changed = dtype && (is_narrow(*dtype) || is_replaced(*dtype));
  return was_changed && graph[value].dtype == DType::kFloat32 ? cast_to(graph, value, *dtype)
                                                              : value;
}

void Widener::adjust_cast(Node& node) const {
  const auto to = node.attributes.find("to");
  const auto* code = to == node.attributes.end() ? nullptr : std::get_if<int64_t>(&to->second);
  if (node.op == "Cast" && code != nullptr &&
      is_replaced(other_float(*code).value_or(DType::kFloat32))) {
    to->second = onnx_code(DType::kFloat32);
  }
}

}  // namespace samebits
