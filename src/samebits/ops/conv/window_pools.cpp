#include "samebits/ops/conv/window_pools.h"

#include <cmath>
#include <limits>

#include "samebits/base/memory.h"

namespace samebits {

namespace {

constexpr int64_t kMostAveragedCodes = INT32_MAX / UINT8_MAX;

// Calls body(window, divisor) for each output pixel.
template <typename T, typename Body>
void for_each_pool_window(ThreadPool& pool, const Pooling& pooling, const T* images, T* output,
                          Body body) {
  const Window& window = pooling.window;
  const int64_t taps = window.taps();
  const int64_t channels = pooling.channels;
  pool.for_ranges(
      window.samples * window.output_pixels(), taps * channels, [&](int64_t begin, int64_t end) {
        BlockLayout layout;
        const auto slot = layout.add<const T*>(taps);
        const T** pixels = slot.in(thread_scratch(layout.bytes()));
        window.for_each_run(begin, end, [&](const WindowRun& run) {
          const int64_t padded =
              pooling.counts_padding ? std::count(run.taps, run.taps + taps, kInPadding) : 0;
          for (int64_t i = 0; i < run.count; ++i) {
            int64_t count = 0;
            for (const int64_t pixel : std::span(run.taps, taps)) {
              if (pixel >= 0) {
                pixels[count++] = images + (pixel + i * run.step) * channels;
              }
            }
            body(PoolWindow<T>{pixels, count, channels, output + (run.first + i) * channels},
                 static_cast<float>(count + padded));
          }
        });
      });
}

// The first of equal maxima wins, and so does a NaN.
template <typename T>
void find_maxima(ThreadPool& pool, const Pooling& pooling, const T* images, T* output,
                 int64_t* sources) {
  using Limits = std::numeric_limits<T>;
  for_each_pool_window(pool, pooling, images, output, [&](const PoolWindow<T>& window, float) {
    for (int64_t channel = 0; channel < window.channels; ++channel) {
      const T* best = nullptr;
      for (const T* pixel : std::span(window.pixels, window.count)) {
        if (best == nullptr || (!std::isnan(best[channel]) && !(pixel[channel] <= best[channel]))) {
          best = pixel;
        }
      }
      const T nothing = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
      window.output[channel] = best == nullptr ? nothing : best[channel];
      if (sources != nullptr) {
        sources[window.output - output + channel] =
            best == nullptr ? -1 : (best - images) / window.channels;
      }
    }
  });
}

}  // namespace

void max_pool(const Context& context, const Pooling& pooling, const Tensor& images, Tensor& output,
              int64_t* sources) {
  const auto run = [&]<typename T>(void (*kernel)(const PoolWindow<T>&)) {
    if (kernel == nullptr || sources != nullptr) {
      find_maxima(context.pool, pooling, images.data<T>(), output.data<T>(), sources);
    } else {
      for_each_pool_window(context.pool, pooling, images.data<T>(), output.data<T>(),
                           [=](const PoolWindow<T>& window, float) { kernel(window); });
    }
  };
  if (images.dtype() == DType::kFloat32) {
    run(context.kernels.max_floats);
  } else if (images.dtype() == DType::kUInt8) {
    run(context.kernels.max_codes);
  } else {
    run.operator()<int8_t>(nullptr);
  }
}

void average_pool(const Context& context, const Pooling& pooling, const float* images,
                  float* output) {
  for_each_pool_window(context.pool, pooling, images, output, context.kernels.average_floats);
}

void average_pool(const Context& context, const Pooling& pooling, const uint8_t* images,
                  const CodeGrid& input_grid, uint8_t* output, const CodeGrid& output_grid) {
  if (pooling.window.taps() > kMostAveragedCodes) {
    throw ValueError("a window has ", pooling.window.taps(),
                     " pixels; an exact average of codes takes at most ", kMostAveragedCodes);
  }
  const float multiplier = output_grid.multiplier(input_grid.scale);
  for_each_pool_window(
      context.pool, pooling, images, output, [&](const PoolWindow<uint8_t>& window, float divisor) {
        context.kernels.average_codes(window, input_grid.zero_point,
                                      multiplier / std::max(divisor, 1.0F), output_grid.range());
      });
}

}  // namespace samebits
