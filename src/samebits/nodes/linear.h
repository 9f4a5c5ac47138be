// The Linear node: one input, and for each output a layer with constant weights.
//
// Layers that read the same input share a node, so that the input is quantized once.
#pragma once
#include "samebits/nodes/weights.h"

namespace samebits {

struct LinearLayer {
  // [in, out]: a float32 constant, or a weight with scales by output.
  ValueId weight;
  ValueId bias = kNoValue;
  ValueId residual = kNoValue;
  Unary activation = Unary::kIdentity;
};

struct LinearInput {
  ValueId value;
  // Without tiles the input stays in float. With them, (value - shift) * gain is quantized.
  std::optional<InputTiles> tiles = {};
  ValueId shift = kNoValue;
  ValueId gain = kNoValue;
  // If there are `settings`, the tiles are quantized as RoundCalibratedTiles does it with these
  // two, and there is no shift or gain.
  std::string method = {};
  Tensor settings = {};
};

Node make_linear_node(std::string name, const LinearInput& input,
                      const std::vector<LinearLayer>& layers);
LinearInput input_of(const Node& linear);
std::vector<LinearLayer> layers_of(const Node& linear);
// Where among the node's inputs a layer has its residual.
size_t residual_slot(size_t layer);
// Whether a range of the input spans all its rows, so that padding rows cannot be left out.
bool mixes_rows(const Node& linear);
// Of any node that quantizes its input dynamically.
RowScaling scaling_of(const Node& node);

class Inference;
// The shape rule of numpy.matmul.
void matmul_shapes(Inference& node);

}  // namespace samebits
