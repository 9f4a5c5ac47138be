// Between float32 matrices and trellis codes, which formats/trellis.h describes.
#pragma once
#include "samebits/formats/qtensor.h"
#include "samebits/ops/context.h"

namespace samebits {

// The codes with the least sum of squared errors, each error counted in units of its row's scale.
QTensor quantize_to_trellis(const Context& context, const Tensor& matrix,
                            const Quantization& quantization);
// int8: what each element is, in units of its row's scale.
Tensor trellis_levels(const Context& context, const QTensor& q);
Tensor dequantize_trellis(const Context& context, const QTensor& q);

}  // namespace samebits
