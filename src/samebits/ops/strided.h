// Loops over tensors. One serves all that read through strides: broadcasting, transposing, slicing.
#pragma once
#include <array>
#include <initializer_list>

#include "samebits/base/thread_pool.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

inline constexpr int kMaxOperands = 3;

// `count` consecutive elements of the output from `first` on, and where each operand has them.
struct StridedRun {
  int64_t first;
  int64_t count;
  std::array<int64_t, kMaxOperands> offset;
  std::array<int64_t, kMaxOperands> step;
};

// Covers a contiguous output of `shape` with runs that are as long as the strides allow.
void for_each_strided_run(ThreadPool& pool, const Shape& shape,
                          std::initializer_list<Shape> strides,
                          FunctionRef<void(const StridedRun&)> visit);

// Calls body(0) ... body(count - 1) on the pool. `cost` is the work of one call, in elements.
template <typename Body>
void for_each_index(ThreadPool& pool, int64_t count, int64_t cost, Body body) {
  pool.for_ranges(count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      body(index);
    }
  });
}

// The lines of a tensor along one axis. Each has `length` elements that lie `step` apart.
struct Lines {
  Lines(const Shape& shape, int axis)
      : length(shape[axis]), step(shape.count(axis + 1, shape.rank())) {}
  int64_t start_of(int64_t line) const { return line / step * length * step + line % step; }

  int64_t length;
  int64_t step;
};

// The strides that read `shape` as if it were broadcast to `rank` axes.
Shape broadcast_strides(const Shape& shape, int rank);

// Fills `output`, whose dtype the source shares. Strides count elements and may be negative.
void copy_strided(ThreadPool& pool, const std::byte* source, const Shape& strides, Tensor& output);

// Output axis i is input axis order[i].
Shape permuted(const Shape& shape, const Shape& order);
void transpose(ThreadPool& pool, const Tensor& input, const Shape& order, Tensor& output);
// The same, into a new tensor.
[[nodiscard]] inline Tensor transpose(ThreadPool& pool, const Tensor& input, const Shape& order) {
  Tensor output(input.dtype(), permuted(input.shape(), order));
  transpose(pool, input, order, output);
  return output;
}

}  // namespace samebits
