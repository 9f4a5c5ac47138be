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

template <int Distance = 1, int Rows>
void butterfly_rows(F32 (&rows)[Rows]) {
  if constexpr (Distance < Rows) {
    unrolled<Rows>([&]<int I>(Count<I>) {
      if constexpr ((I & Distance) == 0) {
        const F32 first = rows[I];
        rows[I] = first + rows[I + Distance];
        rows[I + Distance] = first - rows[I + Distance];
      }
    });
    butterfly_rows<2 * Distance>(rows);
  }
}

// Transforms each column of the row as a matrix of kHadamardOrder rows.
[[gnu::flatten]] inline void mix_across_blocks(const float* input, int64_t count, float* output) {
  const int64_t width = count / kHadamardOrder;
  const auto mix = [=](auto at) {
    // The first three rounds stay within eight neighbouring rows, and so within the registers.
    constexpr int kNear = 8;
    constexpr int kFar = kHadamardOrder / kNear;
    F32 halfway[kFar][kNear];
    for (int64_t group = 0; group < kFar; ++group) {
      F32 rows[kNear];
      unrolled<kNear>(
          [&]<int I>(Count<I>) { rows[I] = at.read(input + (group * kNear + I) * width); });
      butterfly_rows(rows);
      unrolled<kNear>([&]<int I>(Count<I>) { halfway[group][I] = rows[I]; });
    }
    for (int64_t row = 0; row < kNear; ++row) {
      F32 rows[kFar];
      unrolled<kFar>([&]<int I>(Count<I>) { rows[I] = halfway[I][row]; });
      butterfly_rows(rows);
      unrolled<kFar>(
          [&]<int I>(Count<I>) { at.write(output + (int64_t{I} * kNear + row) * width, rows[I]); });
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
