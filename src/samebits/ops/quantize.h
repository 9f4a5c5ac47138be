// Between floats and codes, with given parameters.
#pragma once
#include "samebits/formats/qtensor.h"
#include "samebits/ops/context.h"

namespace samebits {

// x may have any floating dtype; it is cast to float32 first. NaN maps to the zero point.
QTensor quantize(const Context& context, const Tensor& x, const Quantization& quantization);

// For a float32 QTensor the result shares its elements.
Tensor dequantize(const Context& context, const QTensor& q);

// Release 0.1's name for q.codes().
inline Tensor int_repr(const QTensor& q) { return q.codes(); }

// Copies integer codes of any dtype. Throws ValueError if one is outside the type's range.
QTensor from_codes(const Context& context, const Tensor& codes, const Quantization& quantization);

// x as float32. Throws TypeError, naming it, unless it has a floating dtype.
Tensor as_float32(const Context& context, const Tensor& x, const char* name);

}  // namespace samebits
