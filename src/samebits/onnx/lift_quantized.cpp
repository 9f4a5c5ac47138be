// Operators with quantized inputs and outputs, ONNX's and ONNX Runtime's, written out as
// dequantize, the float operator and quantize. Passes fuse that one form back into integer
// operators.
#include <cstring>

#include "samebits/base/checked.h"
#include "samebits/nodes/convolution.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/tiled.h"
#include "samebits/onnx/lift_formula.h"

namespace samebits::lifts {

namespace {

// An operand's codes, scale and zero point are consecutive inputs.
constexpr size_t kOperandInputs = 3;

Expr dequantized(const Source& node, size_t first, int64_t axis = 0) {
  return emit("DequantizeLinear", {node[first], node[first + 1], node[first + 2]},
              {{"axis", axis}});
}

// Without a zero point, the result has the type of the input `like`.
Expr quantized(const Source& node, Expr result, size_t scale, size_t like = 0) {
  const Expr zero_point = node[scale + 1];
  return emit("QuantizeLinear", {result, node[scale], zero_point},
              {{"output_dtype", onnx_code((zero_point ? zero_point : node[like])->dtype)}});
}

// An int32 bias is in units of the product of the two operands' scales.
Expr dequantized_bias(const Source& node, Expr bias) {
  return bias ? emit("DequantizeLinear", {bias, node[1] * node[kOperandInputs + 1]}, {{"axis", -1}})
              : bias;
}

Expr as_standard(const Source& node, std::string op, const Exprs& inputs) {
  return node.lift_as(std::move(op), inputs, node.attributes, node.output_count,
                      node.attributes.integer("opset", onnx::kWrittenOpset))[0];
}

// X, for com.microsoft.QLinearX.
std::string float_name(const Source& node) {
  return node.op.substr(node.op.find("QLinear") + std::strlen("QLinear"));
}

Expr lift_qlinear_conv(const Source& node) {
  const Exprs operands{dequantized(node, 0), dequantized(node, kOperandInputs),
                       dequantized_bias(node, node[8])};
  return quantized(node, as_standard(node, "Conv", operands), 2 * kOperandInputs);
}

Expr lift_qlinear_matmul(const Source& node) {
  const Expr y = emit("MatMul", {dequantized(node, 0, -2), dequantized(node, kOperandInputs, -1)});
  return quantized(node, y, 2 * kOperandInputs);
}

Expr lift_qgemm(const Source& node) {
  constexpr size_t kBias = 2 * kOperandInputs;
  Source gemm = node;
  gemm.attributes["beta"] = node.attributes.real("alpha", 1);
  const Expr a = dequantized(node, 0);
  const Expr b = dequantized(node, kOperandInputs, node.flag("transB") ? 0 : 1);
  const Expr y = as_standard(gemm, "Gemm", {a, b, dequantized_bias(node, node[kBias])});
  return node[kBias + 1] ? quantized(node, y, kBias + 1) : y;
}

Expr lift_qlinear_concat(const Source& node) {
  Exprs parts;
  for (size_t first = 2; first < node.inputs.size(); first += kOperandInputs) {
    parts.push_back(dequantized(node, first));
  }
  return quantized(node, as_standard(node, "Concat", parts), 0, 2);
}

Expr lift_qlinear_unary(const Source& node) {
  const auto reordered = [&](Expr x, Shape (*order_for)(int)) {
    if (!node.flag("channels_last")) {
      return x;
    }
    node.require(x.rank() >= 3,
                 "channels_last needs an input that is known to have 3 or more axes");
    const Shape order = order_for(x.rank());
    return transposed(x, Ints(order.begin(), order.end()));
  };
  const Expr y =
      as_standard(node, float_name(node), {reordered(dequantized(node, 0), channels_first_order)});
  return reordered(quantized(node, y, kOperandInputs), channels_last_order);
}

Expr lift_qlinear_binary(const Source& node) {
  const Expr y = emit(float_name(node), {dequantized(node, 0), dequantized(node, kOperandInputs)});
  return quantized(node, y, 2 * kOperandInputs);
}

Expr lift_matmul_nbits(const Source& node) {
  enum Input : uint8_t { kX, kCodes, kScales, kZeroPoints, kGroupIndices, kBias };
  constexpr int64_t kInt8Activations = 4;
  const int64_t depth = node.attributes.integer("K");
  const int64_t rows = node.attributes.integer("N");
  const int64_t block = node.attributes.integer("block_size");
  const int64_t bits = node.attributes.integer("bits", 4);
  const Expr zeros = node[kZeroPoints];
  node.require((bits == 4 || bits == 8) && depth >= 1 && rows >= 1 && block >= 2 &&
                   block % 2 == 0 && !node[kGroupIndices] &&
                   (!zeros || zeros->dtype == DType::kUInt8),
               "bits must be 4 or 8, block_size even, zero points uint8, and g_idx absent");
  const int64_t blocks = ceil_div(depth, block);
  const auto matrix = [&](Expr bytes, int64_t columns) {
    return bits == 4 ? Expr{node.graph, emit_unpack(*node.graph, bytes.id,
                                                    integer_format(bits, false), {rows, columns})}
                     : reshaped(bytes, {rows, columns});
  };
  // Each row's zero points are padded to a whole byte. Without any, they are the middle code.
  const Tensor middle = Tensor::filled(DType::kUInt8, {1}, static_cast<uint8_t>(1 << (bits - 1)));
  const Expr zero_points = zeros ? sliced(matrix(zeros, round_up(blocks, 8 / bits)), 0, blocks, 1)
                                 : filled(node.constant(Ints{rows, blocks}), middle);
  const Expr scales = reshaped(cast_to(node[kScales], DType::kFloat32), {rows, blocks});
  const Expr codes = matrix(node[kCodes], checked_mul(blocks, block));
  const Expr weight =
      emit("DequantizeLinear", {codes, scales, zero_points}, {{"block_size", block}});
  Expr x = cast_to(node[kX], DType::kFloat32);
  if (depth % block != 0) {
    x = emit("Pad", {x, Ints{0, block - depth % block}, Expr(), Ints{-1}});
  }
  if (node.attributes.integer("accuracy_level", 0) == kInt8Activations) {
    const int64_t tile_size = bits == 4 && block % kGroupDepth == 0 ? kGroupDepth : block;
    x = emit("RoundTiles", {x, Ints{tile_size}},
             {{"scaling", static_cast<int64_t>(RowScaling::kSymmetric)}});
  }
  const Expr y = emit("MatMul", {x, emit("Transpose", {weight})});
  return cast_to(node[kBias] ? y + cast_to(node[kBias], DType::kFloat32) : y, node[kX]->dtype);
}

// com.microsoft.X is the standard X.
Expr lift_as_standard(const Source& node) {
  return as_standard(node, node.op.substr(node.op.rfind('.') + 1),
                     exprs_of(*node.graph, node.inputs));
}

}  // namespace

std::vector<Lift> quantized_lifts() {
  return {
      {"QLinearConv", 8, lift_qlinear_conv},
      {"QLinearMatMul", 8, lift_qlinear_matmul},
      {"com.microsoft.DequantizeLinear", 2, lift_as_standard},
      {"com.microsoft.MatMulNBits", 3, lift_matmul_nbits},
      {"com.microsoft.QGemm", 2, lift_qgemm},
      {"com.microsoft.QLinearAdd", 2, lift_qlinear_binary},
      {"com.microsoft.QLinearAveragePool", 2, lift_qlinear_unary},
      {"com.microsoft.QLinearConcat", 3, lift_qlinear_concat},
      {"com.microsoft.QLinearGlobalAveragePool", 2, lift_qlinear_unary},
      {"com.microsoft.QLinearMul", 2, lift_qlinear_binary},
      {"com.microsoft.QLinearSigmoid", 2, lift_qlinear_unary},
      {"com.microsoft.QLinearSoftmax", 2, lift_qlinear_unary},
      {"com.microsoft.QuantizeLinear", 2, lift_as_standard},
  };
}

}  // namespace samebits::lifts
