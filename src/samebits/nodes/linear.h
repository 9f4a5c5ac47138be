// The Linear node: one input, and for each output a layer with constant weights.
//
// Layers that read the same input share a node, so that the input is quantized once.
#pragma once
#include "samebits/graph/graph.h"
#include "samebits/kernels/kernels.h"

namespace samebits {

struct LinearLayer {
  ValueId weight;            // [in, out], float32 or int8
  ValueId scale = kNoValue;  // [out], with int8 weights
  ValueId bias = kNoValue;
  ValueId residual = kNoValue;
  Unary activation = Unary::kIdentity;
};

Node make_linear_node(std::string name, ValueId input, const std::vector<LinearLayer>& layers,
                      RowScaling scaling = RowScaling::kSymmetric);
RowScaling scaling_of(const Node& linear);
std::vector<LinearLayer> layers_of(const Node& linear);

class Inference;
// The shape rule of numpy.matmul.
void matmul_shapes(Inference& node);

}  // namespace samebits
