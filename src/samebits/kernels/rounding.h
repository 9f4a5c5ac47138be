// What the quantizer spends its time in, beside matrix products.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

// A state holds the top bits of the last codes, the latest lowest. Each lane is a chain of its own.
inline constexpr int kTrellisMemory = kTrellisTaps[kTrellisTapCount - 1];
inline constexpr int kTrellisStates = 1 << kTrellisMemory;
static_assert(kTrellisStates <= 32, "a step's choices are the bits of one lane");

constexpr int parity_of(int state) {
  int parity = 0;
  for (const int tap : kTrellisTaps) {
    parity ^= state >> (tap - 1) & 1;
  }
  return parity;
}

class ViterbiSearch {
 public:
  explicit ViterbiSearch(const TrellisColumn& column)
      : column_(column), subset_size_(1 << (column.bits - 1)) {
    for (int code = 0; code < 2 * subset_size_; ++code) {
      levels_[code] = column.levels->of_code[code];
    }
  }

  [[gnu::flatten]] void run() {
    constexpr float kUnreachable = 1e30F;
    F32 costs[2][kTrellisStates];
    for (int state = 0; state < kTrellisStates; ++state) {
      costs[0][state] = splat(state == 0 ? 0 : kUnreachable);
    }
    const int64_t steps = vectors_for(column_.count);
    for (int64_t step = 0; step < steps; ++step) {
      choices_[step] = advance(target(step), costs[step % 2], costs[1 - step % 2]);
    }
    const F32* last = costs[steps % 2];
    F32 least = last[0];
    F32 best = splat(0.0F);
    for (int state = 1; state < kTrellisStates; ++state) {
      best = select(last[state] < least, splat(static_cast<float>(state)), best);
      least = min(last[state], least);
    }
    I32 state = to_int(best);
    for (int64_t step = steps - 1; step >= 0; --step) {
      const I32 oldest = shift_right(choices_[step], state) & splat(1);
      const I32 before = shift_right(state, splat(1)) | shift_left<kTrellisMemory - 1>(oldest);
      write_step(step, before, state & splat(1));
      state = before;
    }
  }

 private:
  // Without a limit, one far target would drown the later ones in every path's sum of squares.
  F32 target(int64_t step) const {
    return clamp(load(column_.targets + step * kLanes), splat(-128.0F), splat(127.0F));
  }
  static F32 mirrored(F32 x) { return splat(-1.0F) - x; }

  F32 least_error(F32 x, int top_bit) const {
    F32 least = splat(kInfinity);
    for (int i = 0; i < subset_size_; ++i) {
      const F32 error = x - splat(levels_[top_bit * subset_size_ + i]);
      least = min(error * error, least);
    }
    return least;
  }

  // Returns a bit for each state: the top bit of the state from which it is best reached.
  I32 advance(F32 x, const F32* costs, F32* next) const {
    const F32 errors[2][2] = {{least_error(x, 0), least_error(x, 1)},
                              {least_error(mirrored(x), 0), least_error(mirrored(x), 1)}};
    I32 choices = splat(0);
    unrolled<kTrellisStates>([&]<int Turn>(Count<Turn>) {
      constexpr int kState = kTrellisStates - 1 - Turn;
      constexpr int kLow = kState / 2;
      constexpr int kHigh = kLow + kTrellisStates / 2;
      const F32 low = costs[kLow] + errors[parity_of(kLow)][kState % 2];
      const F32 high = costs[kHigh] + errors[parity_of(kHigh)][kState % 2];
      next[kState] = min(high, low);
      choices = shift_left<1>(choices) | shift_right(bits_of(high - low), splat(31));
    });
    return choices;
  }

  void write_step(int64_t step, I32 state, I32 top_bit) const {
    I32 parity = splat(0);
    for (const int tap : kTrellisTaps) {
      parity = parity ^ shift_right(state, splat(tap - 1));
    }
    const Mask is_odd = to_float(parity & splat(1)) == splat(1.0F);
    const Mask is_upper = to_float(top_bit) == splat(1.0F);
    const F32 x = select(is_odd, mirrored(target(step)), target(step));
    F32 least = splat(kInfinity);
    F32 value = splat(0.0F);
    F32 index = splat(0.0F);
    for (int i = 0; i < subset_size_; ++i) {
      const F32 level = select(is_upper, splat(levels_[subset_size_ + i]), splat(levels_[i]));
      const Mask is_nearer = abs(x - level) < least;
      least = min(abs(x - level), least);
      value = select(is_nearer, level, value);
      index = select(is_nearer, splat(static_cast<float>(i)), index);
    }
    store(column_.codes + step * kLanes, to_int(index) + top_bit * splat(subset_size_));
    store(column_.values + step * kLanes, select(is_odd, mirrored(value), value));
  }

  I32 choices_[kTrellisOutputs / kLanes];
  const TrellisColumn& column_;
  int subset_size_;
  float levels_[32] = {};
};

inline void round_to_trellis(const TrellisColumn& column) { ViterbiSearch(column).run(); }

[[gnu::flatten]] inline void add_scaled_rows(StridedRows rows, const float* factors,
                                             int64_t row_count, int64_t count, float* sums) {
  constexpr int kMostVectors = 4;
  for (int64_t at = 0; at < count; at += int64_t{kMostVectors} * kLanes) {
    with_count<kMostVectors>(vectors_for(count - at), [&]<int Vectors>(Count<Vectors>) {
      F32 own[Vectors];
      unrolled<Vectors>([&]<int I>(Count<I>) { own[I] = load(sums + at + int64_t{I} * kLanes); });
      for (int64_t row = 0; row < row_count; ++row) {
        const float* from = rows.data + row * rows.stride + at;
        unrolled<Vectors>([&]<int I>(Count<I>) {
          own[I] = fma(splat(factors[row]), load(from + int64_t{I} * kLanes), own[I]);
        });
      }
      unrolled<Vectors>([&]<int I>(Count<I>) { store(sums + at + int64_t{I} * kLanes, own[I]); });
    });
  }
}

}  // namespace samebits::SAMEBITS_ISA
