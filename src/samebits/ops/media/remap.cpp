#include "samebits/ops/media/remap.h"

#include <cstring>
#include <numeric>

namespace samebits {

namespace {

// Where runs are shorter than this on average, a call to copy each costs more than it saves.
constexpr int64_t kShortestUsefulRun = 8;

// Elements of an output row that are consecutive in the input's row, or are all outside it.
struct Run {
  int64_t source;
  int64_t count;
};

// `block` is the number of elements that each position stands for.
std::vector<Run> runs_of(const AxisMap& map, int64_t block) {
  std::vector<Run> runs;
  int64_t expected = 0;
  for (const int64_t position : map) {
    if (runs.empty() || position != expected) {
      runs.push_back({position == kOutside ? kOutside : position * block, 0});
    }
    runs.back().count += block;
    expected = position == kOutside ? kOutside : position + 1;
  }
  return runs;
}

// The input's row that an output row copies, where the axes of `maps` number the rows.
int64_t source_row(const Shape& input, std::span<const AxisMap> maps, int64_t row) {
  int64_t source = 0;
  int64_t stride = 1;
  for (int64_t axis = std::ssize(maps) - 1; axis >= 0; --axis) {
    const int64_t position = maps[axis][row % std::ssize(maps[axis])];
    if (position == kOutside) {
      return kOutside;
    }
    source += position * stride;
    stride *= input[axis];
    row /= std::ssize(maps[axis]);
  }
  return source;
}

template <typename T>
void copy_runs(const T* from, const std::vector<Run>& runs, T fill, T* to) {
  for (const Run& run : runs) {
    to = run.source == kOutside ? std::fill_n(to, run.count, fill)
                                : std::copy_n(from + run.source, run.count, to);
  }
}

template <typename T>
void copy_elements(const T* from, const AxisMap& map, T fill, T* to) {
  for (const int64_t position : map) {
    *to++ = position == kOutside ? fill : from[position];
  }
}

// A row is the axis `last` and those after it, which keep their positions.
template <typename T>
void remap_rows(ThreadPool& pool, const Tensor& input, std::span<const AxisMap> maps, int last,
                T fill, Tensor& output) {
  const int64_t block = output.shape().count(last + 1, output.rank());
  const int64_t length = output.shape()[last] * block;
  const int64_t input_length = input.shape()[last] * block;
  const std::vector<Run> runs = runs_of(maps[last], block);
  const bool by_element = block == 1 && std::ssize(runs) * kShortestUsefulRun > length;
  pool.for_ranges(output.count() / length, length, [&](int64_t begin, int64_t end) {
    int64_t previous = kOutside;
    for (int64_t row = begin; row < end; ++row) {
      const int64_t source = source_row(input.shape(), maps.first(last), row);
      T* to = output.data<T>() + row * length;
      if (source == kOutside) {
        std::fill_n(to, length, fill);
      } else if (source == previous) {
        std::copy_n(to - length, length, to);
      } else if (by_element) {
        copy_elements(input.data<T>() + source * input_length, maps[last], fill, to);
      } else {
        copy_runs(input.data<T>() + source * input_length, runs, fill, to);
      }
      previous = source;
    }
  });
}

}  // namespace

AxisMap identity_map(int64_t size) {
  AxisMap map(size);
  std::iota(map.begin(), map.end(), 0);
  return map;
}

void remap(ThreadPool& pool, const Tensor& input, std::span<const AxisMap> maps, const Tensor& fill,
           Tensor& output) {
  if (output.count() == 0) {
    return;
  }
  int last = input.rank() - 1;
  while (last >= 0 && std::ssize(maps[last]) == input.shape()[last] &&
         maps[last] == identity_map(input.shape()[last])) {
    --last;
  }
  if (last < 0) {
    std::memcpy(output.data(), input.data(), output.bytes());
    return;
  }
  with_storage(output.dtype(), [&]<typename T>(T value) {
    if (fill) {
      std::memcpy(&value, fill.data(), sizeof(value));
    }
    remap_rows(pool, input, maps, last, value, output);
  });
}

}  // namespace samebits
