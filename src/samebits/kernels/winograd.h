// Winograd's F(2x2, 3x3) on codes. Its transforms only add and subtract, with the filters taken
// four times over, so the sums are exactly those of the plain convolution.
#pragma once
#include "samebits/kernels/matmul/epilogue.h"
#include "samebits/kernels/matmul/word_product.h"

namespace samebits::SAMEBITS_ISA {

// One tile's 4 x 4 pixels become 16 rows of words, which lie `stride` apart.
inline void transform_tile(const uint8_t* const* pixels, int64_t offset, int64_t channels,
                           int16_t* words, int64_t stride) {
  using Bytes16 [[gnu::vector_size(16)]] = uint8_t;
  using Words16 [[gnu::vector_size(32)]] = int16_t;
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    Words16 x[kWinogradPlaces];
    unrolled<kWinogradPlaces>([&]<int I>(Count<I>) {
      Bytes16 bytes;
      __builtin_memcpy(&bytes, pixels[I] + offset + channel, sizeof(bytes));
      x[I] = __builtin_convertvector(bytes, Words16);
    });
    const auto transform = [](Words16& a, Words16& b, Words16& c, Words16& d) {
      const Words16 difference = c - b;
      a -= c;
      d = b - d;
      b += c;
      c = difference;
    };
    unrolled<4>([&]<int I>(Count<I>) { transform(x[I], x[I + 4], x[I + 8], x[I + 12]); });
    unrolled<4>([&]<int I>(Count<I>) {
      Words16* row = x + int64_t{4} * I;
      transform(row[0], row[1], row[2], row[3]);
    });
    unrolled<kWinogradPlaces>([&]<int I>(Count<I>) {
      __builtin_memcpy(words + I * stride + channel, &x[I], sizeof(Words16));
    });
  }
}

// a + b + c for a tile's first row or column, and a - b - c for its second.
inline I32 combine_places(I32 a, I32 b, I32 c, int64_t side) {
  return a + ((b + c) ^ splat(static_cast<int32_t>(-side))) + splat(static_cast<int32_t>(side));
}

// `sums` are those of the columns from `first` on.
[[gnu::flatten]] inline void finish_line(const WinogradTiles& job, const WinogradLine& line,
                                         int64_t first, int64_t end, int64_t place_stride) {
  for_each_bundle(first, end, [&](auto at) {
    const int32_t* sums = job.sums + 4 * line.side * place_stride +
                          line.first_tile * kWinogradColumns + at.at - first;
    // The shift is logical, so the sums are moved up by 2^31 before it.
    const auto offsets =
        splat(-job.parameters.zero_point) * at.read(job.weight_sums) + splat(INT32_MIN / 4);
    finish_sums(
        line.finish, line.pixels, at, offsets,
        [&](int64_t pixel) {
          const int64_t side = pixel % 2;
          const int32_t* own = sums + side * place_stride + pixel / 2 * kWinogradColumns;
          const auto read = [&](int64_t place) {
            return whole(at).read(own + place * place_stride);
          };
          const auto row = [&](int64_t place) {
            return on_parts([=](I32 a, I32 b, I32 c) { return combine_places(a, b, c, side); },
                            read(place), read(place + 1), read(place + 2));
          };
          return on_parts(
              [&](I32 a, I32 b, I32 c) {
                return shift_right(combine_places(a, b, c, line.side) ^ splat(INT32_MIN), splat(2));
              },
              row(0), row(4), row(8));
        },
        [&](int64_t) { return job.parameters.scale; });
  });
}

[[gnu::flatten]] inline void transform_tiles(const TapRuns<uint8_t>& input, int16_t* words,
                                             int64_t stride) {
  for (const TapRun<uint8_t>* run = input.runs; run < input.runs + input.count; ++run) {
    for (int64_t tile = 0; tile < run->pixels; ++tile, words += input.channels) {
      transform_tile(run->taps, tile * input.step, input.channels, words, stride);
    }
  }
}

inline void winograd(const WinogradTiles& job) {
  const int64_t channels = job.input.channels;
  const int64_t word_stride = job.rows * channels + 2 * kPanelColumns;
  const int64_t sum_stride = job.rows * kWinogradColumns + kPanelColumns;
  transform_tiles(job.input, job.words, word_stride);
  for (int64_t first = 0; first < job.columns; first += kWinogradColumns) {
    const int64_t end = smaller(first + kWinogradColumns, job.columns);
    for (int64_t place = 0; place < kWinogradPlaces; ++place) {
      multiply_words({.words = job.words + place * word_stride,
                      .words_stride = channels,
                      .rows = job.rows,
                      .pairs = channels / 2,
                      .panels = (end - first) / kLanes,
                      .pair_stride = 2 * kPanelColumns,
                      .sums = job.sums + place * sum_stride,
                      .sums_stride = kWinogradColumns,
                      .continues = false,
                      .ahead = 2 * job.place_stride,
                      .panel_stride = channels * kLanes},
                     job.weights + place * job.place_stride + first * channels);
    }
    for (const WinogradLine* line = job.lines; line < job.lines + job.line_count; ++line) {
      finish_line(job, *line, first, end, sum_stride);
    }
  }
}

}  // namespace samebits::SAMEBITS_ISA
