// Convolutions in which each channel has a filter of its own. The lanes run over the channels.
#pragma once
#include "samebits/kernels/matmul/epilogue.h"

namespace samebits::SAMEBITS_ISA {

// This many pixels are summed side by side, so that the CPU has independent additions at hand.
inline constexpr int kDepthwiseRows = 4;

// Calls body(Count<height>, first) for the tiles of a run's pixels.
template <typename Body>
void for_each_pixel_tile(int64_t pixels, Body body) {
  int64_t first = 0;
  for (; first + kDepthwiseRows <= pixels; first += kDepthwiseRows) {
    body(Count<kDepthwiseRows>{}, first);
  }
  if (first < pixels) {
    with_count<kDepthwiseRows - 1>(pixels - first, [&](auto height) { body(height, first); });
  }
}

// Calls keep(row, step(... step(zero, row, 0) ..., row, steps - 1)) for each row.
template <int Rows, typename Vector, typename Step, typename Keep>
void sum_taps(int64_t steps, Vector zero, Step step, Keep keep) {
  Vector tile[Rows];
  unrolled<Rows>([&]<int Row>(Count<Row>) { tile[Row] = zero; });
  for (int64_t at = 0; at < steps; ++at) {
    unrolled<Rows>([&]<int Row>(Count<Row>) { tile[Row] = step(tile[Row], Row, at); });
  }
  unrolled<Rows>([&]<int Row>(Count<Row>) { keep(Row, tile[Row]); });
}

// Each tile reads its pixels from end to end, and is finished where it was written.
[[gnu::flatten]] inline void float_depthwise(const FloatDepthwise& job) {
  const TapRuns<float> input = job.input;
  Epilogue epilogue = job.epilogue;
  const int64_t stride = epilogue.output_stride;
  for (const TapRun<float>* run = input.runs; run < input.runs + input.count; ++run) {
    for_each_pixel_tile(run->pixels, [&]<int Rows>(Count<Rows>, int64_t first) {
      float* output = epilogue.output;
      for_each_bundle(0, input.channels, [&, weights = job.weights, pixels = run->taps](auto at) {
        sum_taps<Rows>(
            input.taps, filled(at, splat(0.0F)),
            [&](const auto& sum, int64_t row, int64_t tap) {
              return fma(at.read(pixels[tap] + (first + row) * input.step),
                         at.read(weights + tap * input.channels), sum);
            },
            [&](int64_t row, const auto& sum) { at.write(output + row * stride, sum); });
      });
      finish_in_place(epilogue, Rows, input.channels);
      epilogue.output += Rows * stride;
      epilogue.residual += epilogue.residual != nullptr ? Rows * stride : 0;
    });
  }
}

[[gnu::flatten]] inline void code_depthwise(const CodeDepthwise& job) {
  alignas(64) int32_t sums[kBlockRows * kLanes];
  const TapRuns<uint8_t> input = job.input;
  for (int64_t next = 0; next < input.channels; next += kLanes) {
    // The last vector overlaps the one before it, so that no load passes a pixel's end.
    const int64_t channel = smaller(next, input.channels - kLanes);
    const int16_t* weights = job.weights + 2 * channel;
    int64_t rows = 0;
    for (const TapRun<uint8_t>* run = input.runs; run < input.runs + input.count; ++run) {
      for_each_pixel_tile(
          run->pixels, [&, pixels = run->taps]<int Rows>(Count<Rows>, int64_t first) {
            sum_taps<Rows>((input.taps + 1) / 2, splat(0),
                           [=](I32 sum, int64_t row, int64_t pair) {
                             const int64_t at = (first + row) * input.step + channel;
                             return add_pair_products(sum, pixels[2 * pair] + at,
                                                      pixels[2 * pair + 1] + at,
                                                      weights + 2 * pair * input.channels);
                           },
                           [&](int64_t row, I32 sum) { store(sums + (rows + row) * kLanes, sum); });
            rows += Rows;
          });
    }
    finish_sums(
        job.finish, rows, WholeVector{channel},
        splat(-job.parameters.zero_point) * load(job.weight_sums + channel),
        [&](int64_t row) { return load(sums + row * kLanes); },
        [scale = job.parameters.scale](int64_t) { return scale; });
  }
}

}  // namespace samebits::SAMEBITS_ISA
