// The float32 product of two run-time tensors, broadcast as numpy.matmul does. It gives the bytes
// that a float Linear gives.
#pragma once
#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// The caller has checked the shapes.
void matmul(const Context& context, const Tensor& a, const Tensor& b, Tensor& output);

// Which of an operand's matrices takes part in product number `index` of the batch.
int64_t matrix_of(const Tensor& operand, const Shape& batch, int64_t index);

}  // namespace samebits
