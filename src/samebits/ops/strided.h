// One loop for everything that reads tensors through strides: broadcasting, transposing, slicing.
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

// The strides that read `shape` as if it were broadcast to `rank` axes.
Shape broadcast_strides(const Shape& shape, int rank);

// Fills `output`, whose dtype the source shares. Strides count elements and may be negative.
void copy_strided(ThreadPool& pool, const std::byte* source, const Shape& strides, Tensor& output);

// Output axis i is input axis order[i].
void transpose(ThreadPool& pool, const Tensor& input, const Shape& order, Tensor& output);
Shape permuted(const Shape& shape, const Shape& order);

}  // namespace samebits
