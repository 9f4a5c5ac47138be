// From decoded pixels to a model's input: resize, crop to the centre, scale and normalise.
//
// Resampling is Pillow's for 8-bit images: a pass for each axis, with weights of 22 fractional
// bits, rounded to a byte after each. Only the pixels that the crop keeps are computed.
#pragma once
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// Height, then width.
using ImageSize = std::array<int64_t, 2>;

struct ImageRecipe {
  // none; stretch, to `size`; shortest, which brings the shorter side to size[0] and rounds the
  // other down; or cover, the smallest image that covers `size`, rounded to nearest.
  std::string resize;
  ImageSize size{};
  std::string filter;  // nearest, bilinear or bicubic
  ImageSize crop{};    // what lies outside the image is 0
  // Half of an odd margin is rounded to even, as in torchvision, or else down, as in transformers.
  bool rounds_crop = false;
  double scale = 1;  // multiplies a byte in float64
  // Each subtracts and then divides, in float32, by one number or by one for each channel.
  std::vector<std::pair<std::vector<double>, std::vector<double>>> steps;
};

// uint8 [height, width, channels] to float32 [channels, crop height, crop width].
Tensor prepare_image(const Context& context, const Tensor& pixels, const ImageRecipe& recipe);

}  // namespace samebits
