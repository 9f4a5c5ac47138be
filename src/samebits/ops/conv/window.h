// Which input pixels each output pixel of a convolution or a pool reads. Images are channels-last,
// so a pixel is one contiguous vector, and pixels are numbered through the whole batch.
#pragma once
#include <array>
#include <cstdint>
#include <utility>

#include "samebits/base/function_ref.h"

namespace samebits {

inline constexpr int kMaxWindowRank = 3;

// Tap t of output o is at o * stride + t * dilation - pad_before, where the input's pixels stand
// input_dilation apart. The padding may be negative.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t input_dilation = 1;
  int64_t pad_before = 0;
  int64_t pad_after = 0;
};

// A tap that reads no pixel: in the padding or between dilated pixels, or beyond the padding too.
inline constexpr int64_t kInPadding = -1;
inline constexpr int64_t kPastPadding = -2;

// Neighbouring output pixels of one sample, whose taps move on together.
struct WindowRun {
  int64_t first;
  int64_t count;
  // For the first of them: each tap's input pixel, in row-major order of the kernel.
  const int64_t* taps;
  // From one output pixel to the next, a tap that reads a pixel moves this many on.
  int64_t step;
};

// Axes that an image does not have come first, and keep their defaults.
struct Window {
  int64_t taps() const;
  // Of one sample.
  int64_t input_pixels() const;
  int64_t output_pixels() const;
  // Whether each output pixel reads just the input pixel of the same number.
  bool is_pointwise() const;
  // For an image of two axes: the whole lines of input pixels, as the first pixel and their number,
  // that the output pixels [begin, end) read. There is at least one.
  std::pair<int64_t, int64_t> input_lines(int64_t begin, int64_t end) const;
  // Visits the output pixels [begin, end) in order.
  void for_each_run(int64_t begin, int64_t end, FunctionRef<void(const WindowRun&)> visit) const;

  int64_t samples = 1;
  std::array<WindowAxis, kMaxWindowRank> axes = {};
};

}  // namespace samebits
