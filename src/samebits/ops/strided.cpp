#include "samebits/ops/strided.h"

#include <cstring>

#include "samebits/base/checked.h"

namespace samebits {

namespace {

struct Walk {
  Shape shape;
  std::array<Shape, kMaxOperands> strides;
};

// Drops axes of size 1 and merges neighbours that every operand reads as one. At least one remains.
Walk merge_axes(const Shape& shape, std::initializer_list<Shape> strides) {
  Walk walk;
  const auto stride = [&](size_t operand, int axis) {
    return operand < strides.size() ? strides.begin()[operand][axis] : 0;
  };
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 1) {
      continue;
    }
    bool merges = walk.shape.rank() > 0;
    for (size_t i = 0; merges && i < kMaxOperands; ++i) {
      merges = walk.strides[i].back() == stride(i, axis) * shape[axis];
    }
    if (!merges) {
      walk.shape.push_back(1);
      for (Shape& operand : walk.strides) {
        operand.push_back(0);
      }
    }
    const int last = walk.shape.rank() - 1;
    walk.shape[last] *= shape[axis];
    for (size_t i = 0; i < kMaxOperands; ++i) {
      walk.strides[i][last] = stride(i, axis);
    }
  }
  return walk.shape.rank() > 0 ? walk : Walk{{1}, {{{0}, {0}, {0}}}};
}

// `count` matrices of [rows][columns] become [columns][rows], in strips that stay in the cache.
template <typename T>
void transpose_matrices(ThreadPool& pool, const T* input, int64_t count, int64_t rows,
                        int64_t columns, T* output) {
  constexpr int64_t kStrip = 64;
  const int64_t strips = ceil_div(columns, kStrip);
  pool.for_ranges(count * strips, rows * kStrip, [=](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      const int64_t corner = strip / strips * rows * columns;
      const int64_t first = strip % strips * kStrip;
      const int64_t width = std::min(kStrip, columns - first);
      for (int64_t row = 0; row < rows; ++row) {
        const T* from = input + corner + row * columns + first;
        T* to = output + corner + first * rows + row;
#pragma GCC unroll 8
        for (int64_t i = 0; i < width; ++i) {
          std::memcpy(to + i * rows, from + i, sizeof(T));
        }
      }
    }
  });
}

void walk_range(const Walk& walk, int64_t begin, int64_t end,
                FunctionRef<void(const StridedRun&)> visit) {
  const int last = walk.shape.rank() - 1;
  Shape position = walk.shape;
  StridedRun run{begin, 0, {}, {}};
  const auto move = [&](int axis, int64_t distance) {
    position[axis] += distance;
    for (size_t i = 0; i < kMaxOperands; ++i) {
      run.offset[i] += distance * walk.strides[i][axis];
    }
  };
  int64_t rest = begin;
  for (int axis = last; axis >= 0; --axis) {
    position[axis] = 0;
    move(axis, rest % walk.shape[axis]);
    rest /= walk.shape[axis];
  }
  for (size_t i = 0; i < kMaxOperands; ++i) {
    run.step[i] = walk.strides[i][last];
  }
  for (; run.first < end; run.first += run.count) {
    run.count = std::min(walk.shape[last] - position[last], end - run.first);
    visit(run);
    move(last, run.count);
    for (int axis = last; axis > 0 && position[axis] == walk.shape[axis]; --axis) {
      move(axis, -walk.shape[axis]);
      move(axis - 1, 1);
    }
  }
}

}  // namespace

void for_each_strided_run(ThreadPool& pool, const Shape& shape,
                          std::initializer_list<Shape> strides,
                          FunctionRef<void(const StridedRun&)> visit) {
  if (shape.count() == 0) {
    return;
  }
  const Walk walk = merge_axes(shape, strides);
  pool.for_ranges(shape.count(), 1,
                  [&](int64_t begin, int64_t end) { walk_range(walk, begin, end, visit); });
}

Shape broadcast_strides(const Shape& shape, int rank) {
  const Shape own = shape.strides();
  Shape strides = Shape::filled(rank, 0);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    strides[rank - shape.rank() + axis] = shape[axis] == 1 ? 0 : own[axis];
  }
  return strides;
}

void copy_strided(ThreadPool& pool, const std::byte* source, const Shape& strides, Tensor& output) {
  with_storage(output.dtype(), [&]<typename T>(T) {
    constexpr int64_t kSize = sizeof(T);
    for_each_strided_run(pool, output.shape(), {strides}, [&](const StridedRun& run) {
      const std::byte* from = source + run.offset[0] * kSize;
      std::byte* to = output.data() + run.first * kSize;
      const int64_t step = run.step[0] * kSize;
      if (step == kSize) {
        std::memcpy(to, from, run.count * kSize);
        return;
      }
      for (int64_t i = 0, count = run.count; i < count; ++i) {
        std::memcpy(to + i * kSize, from + i * step, kSize);
      }
    });
  });
}

Shape permuted(const Shape& shape, const Shape& order) {
  Shape result;
  for (const int64_t axis : order) {
    result.push_back(shape[axis]);
  }
  return result;
}

void transpose(ThreadPool& pool, const Tensor& input, const Shape& order, Tensor& output) {
  const Shape strides = permuted(input.shape().strides(), order);
  const Walk walk = merge_axes(output.shape(), {strides});
  const int rank = walk.shape.rank();
  if (output.count() > 0 && (rank == 2 || rank == 3) && walk.strides[0][rank - 2] == 1 &&
      walk.strides[0][rank - 1] == walk.shape[rank - 2]) {
    with_storage(output.dtype(), [&]<typename T>(T) {
      transpose_matrices(pool, input.data<T>(), rank == 3 ? walk.shape[0] : 1, walk.shape[rank - 1],
                         walk.shape[rank - 2], output.data<T>());
    });
    return;
  }
  copy_strided(pool, input.data(), strides, output);
}

}  // namespace samebits
