// Gathers what a block of a convolution's output pixels reads: as rows of a matrix, or as pointers.
#pragma once
#include <cstddef>
#include <span>

#include "samebits/ops/conv/window.h"

namespace samebits {

// Some channels of channels-last images.
struct PixelSource {
  const std::byte* first;  // the first of those channels in pixel 0
  int64_t bytes;           // of those channels
  int64_t stride;          // from one pixel to the next
  const std::byte* end;    // of the images
};

// How many bytes past a row's end gather_patches may overwrite.
inline constexpr int64_t kPatchSlack = 16;

// Row i gets the taps of output pixel begin + i. `padding_of(sample)` is the byte that pads it.
void gather_patches(const Window& window, int64_t begin, int64_t end, const PixelSource& source,
                    FunctionRef<int(int64_t)> padding_of, std::byte* rows, int64_t row_stride);

// table[i * width + tap] points to that tap of output pixel begin + i, or else to `padding`, as do
// the entries past the last tap.
template <typename T>
void point_to_taps(const Window& window, int64_t begin, int64_t end, const T* images,
                   int64_t channels, const T* padding, int64_t width, const T** table) {
  const int64_t taps = window.taps();
  window.for_each_run(begin, end, [=](const WindowRun& run) {
    for (int64_t tap = 0; tap < width; ++tap) {
      const bool reads = tap < taps && run.taps[tap] >= 0;
      const T* first = reads ? images + run.taps[tap] * channels : padding;
      const int64_t step = reads ? run.step * channels : 0;
      const T** entry = table + (run.first - begin) * width + tap;
      for (int64_t i = 0, count = run.count; i < count; ++i) {
        entry[i * width] = first + i * step;
      }
    }
  });
}

}  // namespace samebits
