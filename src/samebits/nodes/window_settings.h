// The attributes with which ONNX's convolutions and pools describe their windows.
#pragma once
#include "samebits/graph/graph.h"
#include "samebits/ops/conv/window.h"

namespace samebits {

class WindowSettings {
 public:
  // Throws ValueError if an attribute is malformed or does not suit the kernel.
  WindowSettings(const Attributes& attributes, const Shape& kernel, bool transposed);

  // Both take the input's sizes along the window's axes, and throw ValueError if it does not fit.
  Dims output_sizes(const Dims& input) const;
  Window window(int64_t samples, const Shape& input) const;

 private:
  enum class Padding : uint8_t { kGiven, kSameUpper, kSameLower };

  WindowAxis resolve(int axis, int64_t input) const;
  WindowAxis resolve_transposed(int axis, int64_t input) const;

  int rank_;
  bool transposed_;
  bool ceil_mode_;
  Padding padding_ = Padding::kGiven;
  std::array<WindowAxis, kMaxWindowRank> axes_ = {};
  Shape output_padding_;
  Shape output_shape_;
};

}  // namespace samebits
