// Helpers written on any instruction set's vector types. Kernels use these instead of std::min and
// its kin: a standard template compiled with wide instructions could replace everyone else's copy.
#pragma once
#include <cstdint>

namespace samebits::SAMEBITS_ISA {

inline constexpr float kInfinity = __builtin_inff();

inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }
inline int64_t vectors_for(int64_t count) { return (count + kLanes - 1) / kLanes; }

inline F32 abs(F32 x) { return from_bits(bits_of(x) & splat(INT32_MAX)); }

// For a magnitude whose own sign bit is clear.
inline F32 with_sign_of(F32 magnitude, F32 sign) {
  return from_bits(bits_of(magnitude) | (bits_of(sign) & splat(INT32_MIN)));
}

// NaN becomes `low`.
inline F32 clamp(F32 x, F32 low, F32 high) { return min(max(x, low), high); }

// Keeps the compiler from regrouping the additions to a sum, where a backend overloads it.
template <typename Sums>
void keep_order(Sums& /*sums*/) {}

// +0 where x is finite, else NaN: a sum of these tells whether a whole array was finite.
inline F32 nan_unless_finite(F32 x) { return x - x; }  // NOLINT(misc-redundant-expression)

inline constexpr float kLaneNumbers[kLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};

// Lane i gets what the halving tree makes of rows[i], for a few instructions a row. The rows are
// overwritten.
template <int Distance = kLanes / 2, typename Combine>
F32 reduce_each(F32 (&rows)[kLanes], Combine combine) {
  if constexpr (Distance == 0) {
    return rows[0];
  } else {
    const Mask is_first = load(kLaneNumbers) < swap_lanes<Distance>(load(kLaneNumbers));
#pragma GCC unroll 8
    for (int i = 0; i < Distance; ++i) {
      rows[i] = combine(select(is_first, rows[i], rows[i + Distance]),
                        swap_lanes<Distance>(select(is_first, rows[i + Distance], rows[i])));
    }
    return reduce_each<Distance / 2>(rows, combine);
  }
}
inline F32 add_each(F32 (&rows)[kLanes]) {
  return reduce_each(rows, [](F32 a, F32 b) { return a + b; });
}

// The position of a full vector in an array.
struct WholeVector {
  static constexpr int64_t count = kLanes;
  int64_t at;

  template <typename T>
  auto read(const T* array, float /*fill*/ = 0) const {
    return load(array + at);
  }
  template <typename T, typename Vector>
  void write(T* array, Vector x) const {
    store(array + at, x);
  }
};

// The position of the last elements of an array. Nothing beyond them is read or written.
struct PartVector {
  int64_t at;
  int64_t count;

  F32 read(const float* array, float fill = 0) const { return load_first(array + at, count, fill); }
  template <typename Integer>
  I32 read(const Integer* array) const {
    Integer lanes[kLanes] = {};
    __builtin_memcpy(lanes, array + at, count * sizeof(Integer));
    return load(lanes);
  }
  template <typename T, typename Vector>
  void write(T* array, Vector x) const {
    T lanes[kLanes];
    store(lanes, x);
    __builtin_memcpy(array + at, lanes, count * sizeof(T));
  }
};

// Calls body(position) for each vector of an array, so that one body serves the tail too.
template <typename Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t count, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    body(WholeVector{at});
  }
  if (at < count) {
    body(PartVector{at, count - at});
  }
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<i>) for each i below N. A pragma would unroll too late for g++ to keep an array
// that i indexes in registers. The caller must be flattened.
template <int N, typename Body>
void unrolled(Body body) {
  if constexpr (N > 0) {
    unrolled<N - 1>(body);
    body(Count<N - 1>{});
  }
}

// The height of the tile that starts with `rows` rows left. The tiles share the rows evenly,
// because a low one waits for its weights.
inline int64_t tile_height(int64_t rows, int64_t most) {
  const int64_t tiles = (rows + most - 1) / most;
  return rows > (most - 1) * tiles ? most : (rows + tiles - 1) / tiles;
}

// Calls body(Count<n>) for a run-time n from 1 to Max, so that tile loops unroll into registers.
template <int Max, typename Body>
void with_count(int64_t n, Body body) {
  if constexpr (Max > 1) {
    if (n < Max) {
      with_count<Max - 1>(n, body);
      return;
    }
  }
  body(Count<Max>{});
}

}  // namespace samebits::SAMEBITS_ISA
