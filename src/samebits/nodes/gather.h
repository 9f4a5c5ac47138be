// Where indices point. Scattering writes to the places that gathering reads.
#pragma once
#include "samebits/tensor/tensor.h"

namespace samebits {

// For GatherElements and ScatterElements: the element that index `i` stands for.
int64_t element_at(const Shape& shape, const Tensor& indices, int axis, int64_t i);

// For GatherND and ScatterND: the number of the slice that the ith row of indices stands for.
int64_t slice_at(const Shape& shape, const Tensor& indices, int batch_axes, int64_t i);

class Inference;
// The shape rules of GatherElements and GatherND.
void gather_elements_shapes(Inference& node);
void gather_nd_shapes(Inference& node);

}  // namespace samebits
