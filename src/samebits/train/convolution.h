// The quantized convolution, channels last: lhs [samples, pixels..., channels] and
// rhs [outputs, taps..., channels / groups]. There is a scale for each sample and each output.
#pragma once
#include "samebits/ops/conv/window.h"
#include "samebits/train/pass.h"

namespace samebits {

struct ConvGeometry {
  // The shapes of lhs, rhs and the output.
  Shape image_shape() const;
  Shape filter_shape() const;
  Shape output_shape() const;

  Window window;
  // How many of the window's axes the tensors have.
  int rank;
  int64_t channels;
  int64_t outputs;
  int64_t groups;
};

// A convolution has no tiles, so both passes throw ValueError if the rule has a tile size.
ForwardPass conv_forward(const Context& context, const Tensor& lhs, const Tensor& rhs,
                         const ConvGeometry& geometry, const Rule& rule,
                         const Tensor& act_range = {});

Tensor conv_backward(const Context& context, const BackwardPass& pass,
                     const ConvGeometry& geometry);

}  // namespace samebits
