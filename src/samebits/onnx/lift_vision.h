// Operators of convolutional networks that are element-wise arithmetic.
#pragma once
#include "samebits/onnx/lift.h"

namespace samebits {

// x * gain + shift, which passes fold into a convolution that comes before it.
ValueId lift_batch_norm(GraphBuilder& graph, const SourceNode& node);
ValueId lift_hard_sigmoid(GraphBuilder& graph, const SourceNode& node);

}  // namespace samebits
