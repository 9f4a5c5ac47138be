// The Linear node: one input, and for each output a layer with constant weights.
//
// Layers that read the same input share a node, so that the input is quantized once.
#pragma once
#include "samebits/graph/graph.h"
#include "samebits/kernels/kernels.h"

namespace samebits {

struct LinearLayer {
  // Without a block: [in, out], float32, or int8 with a scale of [out]. With one: as in
  // TiledWeights.
  ValueId weight;
  ValueId scale = kNoValue;
  ValueId zero_point = kNoValue;
  int64_t depth = 0;
  int64_t block = 0;
  ValueId bias = kNoValue;
  ValueId residual = kNoValue;
  Unary activation = Unary::kIdentity;
};

// How the input is prepared: (value - shift) * gain, then quantized tile by tile or as a whole row.
struct LinearInput {
  ValueId value;
  RowScaling scaling = RowScaling::kSymmetric;
  int64_t tile_size = 0;
  ValueId shift = kNoValue;
  ValueId gain = kNoValue;
};

Node make_linear_node(std::string name, const LinearInput& input,
                      const std::vector<LinearLayer>& layers);
LinearInput input_of(const Node& linear);
// 32, 8 or 4.
int weight_bits(const Graph& graph, const LinearLayer& layer);
RowScaling scaling_of(const Node& linear);
std::vector<LinearLayer> layers_of(const Node& linear);

class Inference;
// The shape rule of numpy.matmul.
void matmul_shapes(Inference& node);

}  // namespace samebits
