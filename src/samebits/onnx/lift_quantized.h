// Operators with quantized inputs and outputs, ONNX's and ONNX Runtime's, written out as
// dequantize, the float operator and quantize. Passes fuse that one form back into integer
// operators.
#pragma once
#include "samebits/onnx/lift.h"

namespace samebits {

ValueId lift_qlinear_conv(GraphBuilder& graph, const SourceNode& node);
ValueId lift_qlinear_matmul(GraphBuilder& graph, const SourceNode& node);
ValueId lift_qgemm(GraphBuilder& graph, const SourceNode& node);
ValueId lift_qlinear_concat(GraphBuilder& graph, const SourceNode& node);
// com.microsoft.QLinearX is X on one input, or on two.
ValueId lift_qlinear_unary(GraphBuilder& graph, const SourceNode& node);
ValueId lift_qlinear_binary(GraphBuilder& graph, const SourceNode& node);
ValueId lift_matmul_nbits(GraphBuilder& graph, const SourceNode& node);
// com.microsoft.X is the standard X.
ValueId lift_as_standard(GraphBuilder& graph, const SourceNode& node);

}  // namespace samebits
