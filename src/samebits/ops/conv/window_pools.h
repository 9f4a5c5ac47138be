// Max and average pooling of channels-last images.
#pragma once
#include "samebits/ops/conv/window.h"
#include "samebits/ops/requantize.h"

namespace samebits {

struct Pooling {
  Window window;
  int64_t channels;
  // Whether an average's divisor counts the taps in the padding.
  bool counts_padding;
};

// For float32, uint8 or int8. If `sources` is not null, it gets the pixel that each maximum came
// from.
void max_pool(const Context& context, const Pooling& pooling, const Tensor& images, Tensor& output,
              int64_t* sources = nullptr);

void average_pool(const Context& context, const Pooling& pooling, const float* images,
                  float* output);

// q = clamp(rne(float(sum of (code - zero point)) * (M / divisor)) + output zero point)
void average_pool(const Context& context, const Pooling& pooling, const uint8_t* images,
                  const CodeGrid& input_grid, uint8_t* output, const CodeGrid& output_grid);

}  // namespace samebits
