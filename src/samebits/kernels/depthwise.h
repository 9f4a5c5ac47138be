// Convolutions in which each channel has a filter of its own. The lanes run over the channels.
#pragma once
#include "samebits/kernels/matmul/epilogue.h"

namespace samebits::SAMEBITS_ISA {

// This many pixels are summed side by side, so that the CPU has independent additions at hand.
inline constexpr int kDepthwiseRows = 4;

// sums[row] = step(... step(zero, row, 0) ..., row, steps - 1), for each row.
template <typename Vector, typename T, typename Step>
void sum_taps(int64_t rows, int64_t steps, Vector zero, T* sums, Step step) {
  for (int64_t row = 0; row < rows; row += kDepthwiseRows) {
    with_count<kDepthwiseRows>(rows - row, [&](auto height) {
      constexpr int kRows = decltype(height)::value;
      Vector tile[kRows];
      unrolled<kRows>([&]<int Row>(Count<Row>) { tile[Row] = zero; });
      for (int64_t at = 0; at < steps; ++at) {
        unrolled<kRows>([&]<int Row>(Count<Row>) { tile[Row] = step(tile[Row], row + Row, at); });
      }
      unrolled<kRows>([&]<int Row>(Count<Row>) { store(sums + (row + Row) * kLanes, tile[Row]); });
    });
  }
}

[[gnu::flatten]] inline void float_depthwise(const FloatDepthwise& job) {
  alignas(64) float sums[kBlockRows * kLanes];
  for_each_vector_from(0, job.channels, [&, job](auto at) {
    sum_taps(job.rows, job.taps, splat(0.0F), sums, [&](F32 sum, int64_t row, int64_t tap) {
      return fma(at.read(job.pixels[row * job.taps + tap]),
                 at.read(job.weights + tap * job.channels), sum);
    });
    finish_rows(job.epilogue, job.rows, at, [&](int64_t row) { return load(sums + row * kLanes); });
  });
}

// One pixel of a whole bundle of channels keeps the CPU busy, so its sums stay in registers.
template <typename Position>
[[gnu::noinline]] void code_depthwise_bundle(const CodeDepthwise& job, Position at) {
  finish_sums(
      job.finish, job.rows, at, splat(-job.parameters.zero_point) * at.read(job.weight_sums),
      [at, pixels = job.pixels, taps = job.taps, channels = job.channels,
       weights = job.weights + 2 * at.at](int64_t row) {
        auto sums = filled(at, splat(0));
        const uint8_t* const* own = pixels + row * taps;
        for (int64_t tap = 0; tap < taps; tap += 2) {
          add_pair_products(sums.parts, own[tap] + at.at, own[tap + 1] + at.at,
                            weights + tap * channels);
        }
        return sums;
      },
      [scale = job.parameters.scale](int64_t) { return scale; });
}

[[gnu::flatten]] inline void code_depthwise(const CodeDepthwise& job) {
  alignas(64) int32_t sums[kBlockRows * kLanes];
  const int64_t taps = job.taps;
  const int64_t channels = job.channels;
  int64_t next = 0;
  if constexpr (kBundleVectors > 1) {
    for (; next + kBundleLanes <= channels; next += kBundleLanes) {
      code_depthwise_bundle(job, WholeBundle{next});
    }
  }
  for (; next < channels; next += kLanes) {
    // The last vector overlaps the one before it, so that no load passes a pixel's end.
    const int64_t first = smaller(next, channels - kLanes);
    const int16_t* weights = job.weights + 2 * first;
    const uint8_t* const* pixels = job.pixels;
    sum_taps(job.rows, taps / 2, splat(0), sums, [=](I32 sum, int64_t row, int64_t pair) {
      const uint8_t* const* two = pixels + row * taps + 2 * pair;
      return add_pair_products(sum, two[0] + first, two[1] + first, weights + 2 * pair * channels);
    });
    finish_sums(
        job.finish, job.rows, WholeVector{first},
        splat(-job.parameters.zero_point) * load(job.weight_sums + first),
        [&](int64_t row) { return load(sums + row * kLanes); },
        [scale = job.parameters.scale](int64_t) { return scale; });
  }
}

}  // namespace samebits::SAMEBITS_ISA
