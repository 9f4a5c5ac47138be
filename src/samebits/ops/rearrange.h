// Moves a quantized tensor's codes without changing one. Each throws ValueError where the result's
// parameters could not be described by an axis and a tile size.
#pragma once
#include <span>

#include "samebits/formats/qtensor.h"
#include "samebits/ops/context.h"

namespace samebits {

// The given indices of one axis, in order; a negative one counts from the end.
QTensor take(const QTensor& q, int64_t axis, std::span<const int64_t> indices);

// One size may be -1.
QTensor reshape(const QTensor& q, const Shape& shape);

// Axis i of the result is axis order[i] of q.
QTensor transpose(const Context& context, const QTensor& q, const Shape& order);

}  // namespace samebits
