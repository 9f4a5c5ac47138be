// The fused nodes Convolution and IntegerLinear: a layer with constant weights over channels-last
// floats or uint8 codes. IntegerLinear is the case without a window, with a weight of [in, out].
//
// Besides a convolution's own attributes they have these, all optional:
//   transposed    the weight is laid out, and the window moves, as in ConvTranspose
//   activation    a Unary, and
//   low, high     the epilogue's bounds, for a float result
//   sums          the result is the exact int32 sums
//   output_grid   the result is codes
#pragma once
#include "samebits/nodes/operator.h"
#include "samebits/ops/conv/window.h"
#include "samebits/ops/requantize.h"

namespace samebits {

struct ConvolutionInput {
  // Codes have a zero point, and a scale unless the result is sums: one, or one for each sample. A
  // bias is float32, or int32 in units of the two scales' product.
  enum : uint8_t {
    kImages,
    kWeight,
    kBias,
    kResidual,
    kScale,
    kZeroPoint,
    kWeightScale,
    kWeightZeroPoint,
    kCount
  };
};

inline bool is_fused_convolution(const Node& node) {
  return operator_of(node).is_fused_convolution;
}

// Whether the result is floats, to which nothing has been done after the bias.
bool has_plain_float_result(const Node& convolution);

// Whether each output pixel reads just the input pixel of the same number.
bool is_pointwise(const Node& convolution, const Shape& weight);

// Whether it is 3 x 3 on codes, and faster here by Winograd's method, which takes whole images.
bool suits_winograd(const Kernels& kernels, const Node& convolution, const Shape& weight);

// Its window, if each channel has a filter of its own and the images have two axes.
std::optional<Window> depthwise_window(const Node& convolution, const Shape& images,
                                       const Shape& weight);

// The order of axes that moves the channels from second to last, and the one that moves them back.
Shape channels_last_order(int rank);
Shape channels_first_order(int rank);

}  // namespace samebits
