// One output pixel of a pool. The lanes run over the channels, and the window is taken in order.
#pragma once
#include "samebits/kernels/elementwise.h"
#include "samebits/kernels/quantize.h"

namespace samebits::SAMEBITS_ISA {

template <typename T, typename Vector, typename Step, typename Finish>
[[gnu::flatten]] void pool(const PoolWindow<T> window, Vector start, Step step, Finish finish) {
  for_each_vector(window.channels, [&](auto at) {
    Vector total = start;
    for (int64_t i = 0; i < window.count; ++i) {
      total = step(total, at.read(window.pixels[i]));
    }
    at.write(window.output, finish(total));
  });
}

inline void max_floats(const PoolWindow<float>& window) {
  pool(
      window, splat(-kInfinity), [](F32 best, F32 x) { return maximum(best, x); },
      [](F32 best) { return best; });
}

inline void max_codes(const PoolWindow<uint8_t>& window) {
  pool(
      window, splat(0.0F), [](F32 best, I32 x) { return max(best, to_float(x)); },
      [](F32 best) { return to_int(best); });
}

inline void average_floats(const PoolWindow<float>& window, float divisor) {
  pool(
      window, splat(0.0F), [](F32 sum, F32 x) { return sum + x; },
      [=](F32 sum) { return sum / splat(divisor); });
}

inline void average_codes(const PoolWindow<uint8_t>& window, int32_t zero_point, float multiplier,
                          const CodeRange& range) {
  const Requantize requantize(range);
  pool(
      window, splat(-zero_point * static_cast<int32_t>(window.count)),
      [](I32 sum, I32 x) { return sum + x; },
      [&](I32 sum) { return requantize(to_float(sum), splat(multiplier)); });
}

}  // namespace samebits::SAMEBITS_ISA
