// Gathers what a block of a convolution's output pixels reads: as rows of a matrix, or as pointers.
#pragma once
#include <algorithm>
#include <cstddef>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/kernels/kernels.h"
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

// Finds the taps of blocks of output pixels, in the calling thread's scratch.
template <typename T>
class TapFinder {
 public:
  TapFinder(const Window& window, const T* images, int64_t first_pixel, int64_t channels)
      : window_(window),
        images_(images),
        first_pixel_(first_pixel),
        taps_(window.taps()),
        channels_(channels) {
    // A tap in the padding moves on like the others.
    const WindowAxis& width = window.axes.back();
    const int64_t longest =
        std::clamp<int64_t>(width.input, 1, checked_mul(kBlockRows, width.stride));
    BlockLayout layout;
    const auto table = layout.add<const T*>(kBlockRows * (taps_ + 1));
    const auto padding = layout.add<T>(checked_mul(longest, channels));
    std::byte* scratch = thread_scratch(layout.bytes());
    table_ = table.in(scratch);
    padding_ = padding.in(scratch);
  }

  // For at most kBlockRows pixels, whose padding holds `fill`. The result lasts until the next
  // call.
  TapRuns<T> find(int64_t first, int64_t pixels, T fill) {
    int64_t count = 0;
    window_.for_each_run(first, first + pixels, [&](const WindowRun& run) {
      const T** taps = table_ + count * (taps_ + 1);
      bool is_padded = false;
      for (int64_t tap = 0; tap < taps_; ++tap) {
        is_padded |= run.taps[tap] < 0;
        taps[tap] =
            run.taps[tap] < 0 ? padding_ : images_ + (run.taps[tap] - first_pixel_) * channels_;
      }
      taps[taps_] = taps[0];
      runs_[count++] = {taps, run.count};
      const int64_t needed = is_padded ? ((run.count - 1) * run.step + 1) * channels_ : 0;
      filled_ = fill == fill_ ? filled_ : 0;
      fill_ = fill;
      if (needed > filled_) {
        std::fill(padding_ + filled_, padding_ + needed, fill);
        filled_ = needed;
      }
    });
    return {runs_.data(), count, taps_, window_.axes.back().stride * channels_, channels_};
  }

 private:
  const Window& window_;
  const T* images_;
  int64_t first_pixel_;
  int64_t taps_;
  int64_t channels_;
  const T** table_;
  T* padding_;
  T fill_ = 0;
  int64_t filled_ = 0;
  std::array<TapRun<T>, kBlockRows> runs_;
};

}  // namespace samebits
