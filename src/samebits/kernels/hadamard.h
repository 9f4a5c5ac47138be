// Rotates a row by two Hadamard transforms, each as five rounds of sums and differences.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

template <int Distance>
F32 butterfly_lanes(F32 x) {
  static constexpr auto kSigns = [] {
    struct {
      float lane[kLanes];
    } signs{};
    for (int i = 0; i < kLanes; ++i) {
      signs.lane[i] = (i & Distance) != 0 ? -1 : 1;
    }
    return signs;
  }();
  return fma(x, load(kSigns.lane), swap_lanes<Distance>(x));
}

// output = after * B(before * input)
[[gnu::flatten]] inline void mix_within_blocks(const float* input, const float* before,
                                               const float* after, int64_t count, float* output) {
  static_assert(kHadamardOrder == int64_t{2} * kLanes);
  const auto mixed = [=](int64_t at) {
    const F32 x = load(input + at) * load(before + at);
    return butterfly_lanes<8>(butterfly_lanes<4>(butterfly_lanes<2>(butterfly_lanes<1>(x))));
  };
  for (int64_t at = 0; at < count; at += kHadamardOrder) {
    const F32 first = mixed(at);
    const F32 second = mixed(at + kLanes);
    store(output + at, (first + second) * load(after + at));
    store(output + at + kLanes, (first - second) * load(after + at + kLanes));
  }
}

// Transforms each column of the row as a matrix of kHadamardOrder rows.
[[gnu::flatten]] inline void mix_across_blocks(const float* input, int64_t count, float* output) {
  const int64_t width = count / kHadamardOrder;
  const auto mix = [=](auto at) {
    F32 rows[kHadamardOrder];
    for (int64_t row = 0; row < kHadamardOrder; ++row) {
      rows[row] = at.read(input + row * width);
    }
    for (int64_t distance = 1; distance < kHadamardOrder; distance *= 2) {
      for (int64_t row = 0; row < kHadamardOrder; row = (row + distance + 1) & ~distance) {
        const F32 first = rows[row];
        rows[row] = first + rows[row + distance];
        rows[row + distance] = first - rows[row + distance];
      }
    }
    for (int64_t row = 0; row < kHadamardOrder; ++row) {
      at.write(output + row * width, rows[row]);
    }
  };
  if (width < kLanes) {
    return mix(PartVector{0, width});
  }
  // The last vector overlaps the one before, which is faster than a part of a vector.
  for (int64_t at = 0; at < width; at += kLanes) {
    mix(WholeVector{smaller(at, width - kLanes)});
  }
}

inline void hadamard(const HadamardRow& row) {
  if (row.is_transposed) {
    mix_across_blocks(row.input, row.count, row.scratch);
    mix_within_blocks(row.scratch, row.signs, row.gain, row.count, row.output);
  } else {
    mix_within_blocks(row.input, row.gain, row.signs, row.count, row.scratch);
    mix_across_blocks(row.scratch, row.count, row.output);
  }
}

}  // namespace samebits::SAMEBITS_ISA
