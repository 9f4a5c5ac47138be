// One operator on quantized tensors, as a call. It goes through the passes that a file goes
// through, so it has the bytes of the same layer in a Session.
#pragma once
#include <variant>

#include "samebits/formats/qtensor.h"
#include "samebits/graph/attributes.h"
#include "samebits/ops/context.h"

namespace samebits {

// An empty Tensor leaves an input out.
using EagerOperand = std::variant<Tensor, QTensor>;

// `op` is a standard ONNX operator with one output. Its quantized operands have 8 bits and one
// scale, apart from a convolution's weight; beside such a weight, a float input gets a scale for
// each sample. With `output`, whose shape does not matter, the result is quantized.
EagerOperand run_eagerly(const Context& context, const std::string& op,
                         const std::vector<EagerOperand>& operands, const Attributes& attributes,
                         const std::optional<Quantization>& output);

}  // namespace samebits
