#include "samebits/ops/media/interpolate.h"

#include <cmath>

#include "samebits/base/memory.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

struct Tap {
  int64_t position;
  float weight;
};

// Output position i is the weighted sum of at(i), which is never empty.
struct Taps {
  std::span<const Tap> at(int64_t i) const { return {&all[starts[i]], starts[i + 1] - starts[i]}; }

  std::vector<Tap> all;
  std::vector<size_t> starts{0};
};

// Keys' cubic convolution, in factors, so that it is exactly 0 at the neighbours.
double weight_at(const Filter& filter, double distance) {
  const double a = filter.cubic_a;
  const double d = std::abs(distance);
  if (!filter.is_cubic) {
    return std::max(1 - d, 0.0);
  }
  if (d <= 1) {
    return (d - 1) * (((a + 2) * d - 1) * d - 1);
  }
  return d < 2 ? a * (d - 1) * (d - 2) * (d - 2) : 0;
}

Taps taps_of(const Filter& filter, const AxisSampling& sampling, int64_t size) {
  const double reach = (filter.is_cubic ? 2 : 1) / sampling.sharpness;
  Taps taps;
  for (const double centre : sampling.coordinates) {
    const auto first = static_cast<int64_t>(std::ceil(centre - reach));
    const auto last = static_cast<int64_t>(std::floor(centre + reach));
    const auto weight = [&](int64_t i) {
      const bool excluded = filter.excludes_outside && (i < 0 || i >= size);
      return excluded ? 0
                      : weight_at(filter, (static_cast<double>(i) - centre) * sampling.sharpness);
    };
    double total = 0;
    for (int64_t i = first; i <= last; ++i) {
      total += weight(i);
    }
    for (int64_t i = first; i <= last; ++i) {
      if (weight(i) != 0) {
        taps.all.push_back(
            {std::clamp<int64_t>(i, 0, size - 1), static_cast<float>(weight(i) / total)});
      }
    }
    if (taps.all.size() == taps.starts.back()) {
      taps.all.push_back({0, 0});
    }
    taps.starts.push_back(taps.all.size());
  }
  return taps;
}

void mix_elements(const float* from, const Taps& taps, int64_t count, float* to) {
  const Tap* tap = taps.all.data();
  for (int64_t i = 0; i < count; ++i) {
    const Tap* end = taps.all.data() + taps.starts[i + 1];
    float sum = tap->weight * from[tap->position];
    for (++tap; tap != end; ++tap) {
      sum += tap->weight * from[tap->position];
    }
    to[i] = sum;
  }
}

// The same arithmetic, where a position stands for a row of `length` elements.
void mix_rows(const Kernels& kernels, const float* from, std::span<const Tap> taps, int64_t length,
              float* scratch, float* to) {
  const auto weigh = [&](const Tap& tap, float* product) {
    kernels.binary(Binary::kMul, from + tap.position * length, 1, &tap.weight, 0, length, product);
  };
  weigh(taps.front(), to);
  for (const Tap& tap : taps.subspan(1)) {
    weigh(tap, scratch);
    kernels.binary(Binary::kAdd, to, 1, scratch, 1, length, to);
  }
}

void interpolate_axis(const Context& context, const Tensor& input, int axis, const Taps& taps,
                      Tensor& output) {
  const int64_t outer = input.shape().count(0, axis);
  const int64_t inner = input.shape().count(axis + 1, input.rank());
  const int64_t stride = input.count() / outer;
  const int64_t size = output.shape()[axis];
  const auto* from = input.data<float>();
  auto* to = output.data<float>();
  if (inner == 1) {
    for_each_index(context.pool, outer, std::ssize(taps.all), [&](int64_t line) {
      mix_elements(from + line * stride, taps, size, to + line * size);
    });
    return;
  }
  context.pool.for_ranges(outer * size, inner, [&](int64_t begin, int64_t end) {
    auto* scratch = reinterpret_cast<float*>(thread_scratch(bytes_of(DType::kFloat32, {inner})));
    for (int64_t row = begin; row < end; ++row) {
      mix_rows(context.kernels, from + row / size * stride, taps.at(row % size), inner, scratch,
               to + row * inner);
    }
  });
}

}  // namespace

void interpolate(const Context& context, const Tensor& input, const Filter& filter,
                 std::span<const AxisSampling> axes, Tensor& output) {
  Tensor source = input;
  for (const AxisSampling& sampling : axes) {
    Shape shape = source.shape();
    const Taps taps = taps_of(filter, sampling, shape[sampling.axis]);
    shape[sampling.axis] = std::ssize(sampling.coordinates);
    Tensor target = &sampling == &axes.back() ? output : Tensor(DType::kFloat32, shape);
    interpolate_axis(context, source, sampling.axis, taps, target);
    source = target;
  }
}

}  // namespace samebits
