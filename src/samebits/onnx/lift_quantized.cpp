#include "samebits/onnx/lift_quantized.h"

#include "samebits/base/checked.h"
#include "samebits/nodes/convolution.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/tiled.h"
#include "samebits/onnx/model.h"

namespace samebits {

namespace {

// Codes, their scale and their zero point are consecutive inputs.
constexpr size_t kOperandInputs = 3;

ValueId dequantized(GraphBuilder& graph, const SourceNode& node, size_t first, int64_t axis = 0) {
  return graph.emit("DequantizeLinear",
                    {node.input(first), node.input(first + 1), node.input(first + 2)},
                    {{"axis", axis}});
}

// Without a zero point, the result has the type of the input `like`.
ValueId quantized(GraphBuilder& graph, const SourceNode& node, ValueId result, size_t scale,
                  size_t like = 0) {
  const ValueId zero_point = node.input(scale + 1);
  const DType dtype = graph[zero_point != kNoValue ? zero_point : node.input(like)].dtype;
  return graph.emit("QuantizeLinear", {result, node.input(scale), zero_point},
                    {{"output_dtype", onnx_code(dtype)}});
}

// An int32 bias is in units of the product of the two operands' scales.
ValueId dequantized_bias(GraphBuilder& graph, const SourceNode& node, size_t bias) {
  if (node.input(bias) == kNoValue) {
    return kNoValue;
  }
  const ValueId unit = graph.emit("Mul", {node.input(1), node.input(kOperandInputs + 1)});
  return graph.emit("DequantizeLinear", {node.input(bias), unit}, {{"axis", int64_t{-1}}});
}

ValueId as_float_operator(GraphBuilder& graph, SourceNode node, std::string op,
                          std::vector<ValueId> inputs) {
  node.op = std::move(op);
  node.inputs = std::move(inputs);
  node.opset = node.attributes.integer("opset", onnx::kWrittenOpset);
  return lift(graph, std::move(node)).front();
}

std::string float_name(const SourceNode& node) {
  constexpr std::string_view kPrefix = "com.microsoft.QLinear";
  return node.op.substr(kPrefix.size());
}

ValueId reordered(GraphBuilder& graph, const SourceNode& node, ValueId x, Shape (*order_for)(int)) {
  if (node.attributes.integer("channels_last", 0) == 0) {
    return x;
  }
  if (graph.rank(x) < 3) {
    throw ValueError("in ", node.label(),
                     ", channels_last needs an input that is known to have 3 or more axes");
  }
  const Shape order = order_for(graph.rank(x));
  return graph.emit("Transpose", {x}, {{"perm", Ints(order.begin(), order.end())}});
}

}  // namespace

ValueId lift_qlinear_conv(GraphBuilder& graph, const SourceNode& node) {
  const ValueId result =
      as_float_operator(graph, node, "Conv",
                        {dequantized(graph, node, 0), dequantized(graph, node, kOperandInputs),
                         dequantized_bias(graph, node, 8)});
  return quantized(graph, node, result, 2 * kOperandInputs);
}

ValueId lift_qlinear_matmul(GraphBuilder& graph, const SourceNode& node) {
  const ValueId result = graph.emit(
      "MatMul", {dequantized(graph, node, 0, -2), dequantized(graph, node, kOperandInputs, -1)});
  return quantized(graph, node, result, 2 * kOperandInputs);
}

ValueId lift_qgemm(GraphBuilder& graph, const SourceNode& node) {
  constexpr size_t kBias = 2 * kOperandInputs;
  SourceNode gemm = node;
  gemm.attributes["beta"] = node.attributes.real("alpha", 1);
  const int64_t output_axis = node.attributes.integer("transB", 0) != 0 ? 0 : 1;
  const ValueId result = as_float_operator(
      graph, gemm, "Gemm",
      {dequantized(graph, node, 0), dequantized(graph, node, kOperandInputs, output_axis),
       dequantized_bias(graph, node, kBias)});
  return node.input(kBias + 1) == kNoValue ? result : quantized(graph, node, result, kBias + 1);
}

ValueId lift_qlinear_concat(GraphBuilder& graph, const SourceNode& node) {
  std::vector<ValueId> parts;
  for (size_t first = 2; first < node.inputs.size(); first += kOperandInputs) {
    parts.push_back(dequantized(graph, node, first));
  }
  return quantized(graph, node, as_float_operator(graph, node, "Concat", parts), 0, 2);
}

ValueId lift_qlinear_unary(GraphBuilder& graph, const SourceNode& node) {
  const ValueId x = reordered(graph, node, dequantized(graph, node, 0), channels_first_order);
  const ValueId result =
      quantized(graph, node, as_float_operator(graph, node, float_name(node), {x}), kOperandInputs);
  return reordered(graph, node, result, channels_last_order);
}

ValueId lift_qlinear_binary(GraphBuilder& graph, const SourceNode& node) {
  const ValueId result = graph.emit(
      float_name(node), {dequantized(graph, node, 0), dequantized(graph, node, kOperandInputs)});
  return quantized(graph, node, result, 2 * kOperandInputs);
}

ValueId lift_matmul_nbits(GraphBuilder& graph, const SourceNode& node) {
  enum Input : uint8_t { kX, kCodes, kScales, kZeroPoints, kGroupIndices, kBias };
  constexpr int64_t kInt8Activations = 4;
  const int64_t depth = node.attributes.integer("K");
  const int64_t rows = node.attributes.integer("N");
  const int64_t block = node.attributes.integer("block_size");
  const int64_t bits = node.attributes.integer("bits", 4);
  const ValueId zeros = node.input(kZeroPoints);
  if ((bits != 4 && bits != 8) || depth < 1 || rows < 1 || block < 2 || block % 2 != 0 ||
      node.input(kGroupIndices) != kNoValue ||
      (zeros != kNoValue && graph[zeros].dtype != DType::kUInt8)) {
    throw ValueError("in ", node.label(),
                     ", bits must be 4 or 8, block_size even, zero points uint8, and g_idx absent");
  }
  const int64_t blocks = ceil_div(depth, block);
  const auto matrix = [&](ValueId bytes, int64_t columns) {
    return bits == 4 ? emit_unpack(graph, bytes, integer_format(bits, false), {rows, columns})
                     : graph.emit("Reshape", {bytes, graph.integers({rows, columns})});
  };
  ValueId zero_points = kNoValue;
  if (zeros == kNoValue) {
    const Tensor middle = Tensor::filled(DType::kUInt8, {1}, static_cast<uint8_t>(1 << (bits - 1)));
    zero_points =
        graph.emit("ConstantOfShape", {graph.integers({rows, blocks})}, {{"value", middle}});
  } else {  // each row's are padded to a whole byte
    zero_points =
        graph.emit("Slice", {matrix(zeros, round_up(blocks, 8 / bits)), graph.integers({0}),
                             graph.integers({blocks}), graph.integers({1})});
  }
  const ValueId scales = graph.emit(
      "Reshape",
      {cast_to(graph, node.input(kScales), DType::kFloat32), graph.integers({rows, blocks})});
  const ValueId weight =
      graph.emit("DequantizeLinear",
                 {matrix(node.input(kCodes), checked_mul(blocks, block)), scales, zero_points},
                 {{"block_size", block}});
  ValueId x = cast_to(graph, node.input(kX), DType::kFloat32);
  if (depth % block != 0) {
    x = graph.emit("Pad",
                   {x, graph.integers({0, block - depth % block}), kNoValue, graph.integers({-1})});
  }
  if (node.attributes.integer("accuracy_level", 0) == kInt8Activations) {
    const int64_t tile_size = bits == 4 && block % kInt4Group == 0 ? kInt4Group : block;
    x = graph.emit("RoundTiles", {x, graph.integers({tile_size})},
                   {{"scaling", static_cast<int64_t>(RowScaling::kSymmetric)}});
  }
  ValueId y = graph.emit("MatMul", {x, graph.emit("Transpose", {weight})});
  if (node.input(kBias) != kNoValue) {
    y = graph.emit("Add", {y, cast_to(graph, node.input(kBias), DType::kFloat32)});
  }
  return cast_to(graph, y, graph[node.input(kX)].dtype);
}

ValueId lift_as_standard(GraphBuilder& graph, const SourceNode& node) {
  return as_float_operator(graph, node, node.op.substr(node.op.rfind('.') + 1), node.inputs);
}

}  // namespace samebits
