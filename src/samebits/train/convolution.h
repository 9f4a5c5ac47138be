// The quantized convolution, channels last: lhs [samples, pixels..., channels] and
// rhs [outputs, taps..., channels / groups]. There is a scale for each sample and each output.
#pragma once
#include "samebits/ops/conv/window.h"
#include "samebits/train/pass.h"

namespace samebits {

struct ConvGeometry {
  // `steps` is the number of groups, and then for each axis the last five members of WindowAxis.
  static ConvGeometry of(const Shape& lhs, const Shape& rhs, std::span<const int64_t> steps);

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

// A convolution has neither tiles nor a rotation, so both passes throw ValueError if the rule does.
ForwardPass conv_forward(const Context& context, const Tensor& lhs, const Tensor& rhs,
                         const ConvGeometry& geometry, const Rule& rule,
                         const Tensor& act_range = {}, const ForwardMemory& memory = {});
// The same from filters that are quantized already, in byte codes.
ForwardPass conv_forward(const Context& context, const Tensor& lhs, const Operand& filters,
                         const ConvGeometry& geometry, const Rule& rule, const Tensor& act_range,
                         const ForwardMemory& memory);

Tensor conv_backward(const Context& context, const BackwardPass& pass,
                     const ConvGeometry& geometry);

}  // namespace samebits
