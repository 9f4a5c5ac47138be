#include "samebits/ops/conv/window.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "samebits/base/checked.h"

namespace samebits {

namespace {

int64_t product_of(const Window& window, int64_t WindowAxis::*size) {
  int64_t product = 1;
  for (const WindowAxis& axis : window.axes) {
    product = checked_mul(product, axis.*size);
  }
  return product;
}

// The input's index that a tap reads along one axis, or why there is none.
int64_t source_of(const WindowAxis& axis, int64_t output, int64_t tap) {
  const int64_t at = output * axis.stride + tap * axis.dilation - axis.pad_before;
  const int64_t length = (axis.input - 1) * axis.input_dilation + 1;
  if (at < 0 || at >= length) {
    return at >= length + axis.pad_after ? kPastPadding : kInPadding;
  }
  if (axis.input_dilation == 1) {
    return at;
  }
  return at % axis.input_dilation == 0 ? at / axis.input_dilation : kInPadding;
}

// Goes one axis deeper, from a plane or a line to an index within it.
int64_t within(int64_t outer, const WindowAxis& axis, int64_t source) {
  return outer < 0 || source < 0 ? std::min(outer, source) : outer * axis.input + source;
}

// The outputs [first, last) whose taps all read pixels along this axis.
std::pair<int64_t, int64_t> interior_of(const WindowAxis& axis) {
  const int64_t room = axis.input + axis.pad_before - (axis.kernel - 1) * axis.dilation;
  if (axis.input_dilation != 1 || room <= 0) {
    return {0, 0};
  }
  return {ceil_div(std::max<int64_t>(axis.pad_before, 0), axis.stride),
          std::min(ceil_div(room, axis.stride), axis.output)};
}

}  // namespace

int64_t Window::taps() const { return product_of(*this, &WindowAxis::kernel); }
int64_t Window::input_pixels() const { return product_of(*this, &WindowAxis::input); }
int64_t Window::output_pixels() const { return product_of(*this, &WindowAxis::output); }

bool Window::is_pointwise() const {
  return std::all_of(axes.begin(), axes.end(), [](const WindowAxis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.input_dilation == 1 &&
           axis.pad_before == 0 && axis.output == axis.input;
  });
}

std::pair<int64_t, int64_t> Window::input_lines(int64_t begin, int64_t end) const {
  const WindowAxis& height = axes[1];
  const WindowAxis& width = axes[2];
  const auto line_of = [&](int64_t pixel, int64_t tap) {
    const auto [sample, y] = std::div(pixel / width.output, height.output);
    const int64_t source = y * height.stride + tap * height.dilation - height.pad_before;
    return sample * height.input + std::clamp<int64_t>(source, 0, height.input - 1);
  };
  const int64_t first = line_of(begin, 0);
  return {first * width.input, (line_of(end - 1, height.kernel - 1) + 1 - first) * width.input};
}

void Window::for_each_run(int64_t begin, int64_t end,
                          FunctionRef<void(const WindowRun&)> visit) const {
  const auto& [depth, height, width] = axes;
  const auto [interior_begin, interior_end] = interior_of(width);
  thread_local std::vector<int64_t> storage;
  const int64_t lines = depth.kernel * height.kernel;
  storage.resize(taps() + lines);
  int64_t* const sources = storage.data();
  int64_t* const in_lines = sources + taps();
  for (int64_t first = begin; first < end;) {
    const auto [line, first_x] = std::div(first, width.output);
    const auto [plane, y] = std::div(line, height.output);
    const auto [sample, z] = std::div(plane, depth.output);
    for (int64_t i = 0; i < depth.kernel; ++i) {
      const int64_t in_plane = within(sample, depth, source_of(depth, z, i));
      for (int64_t j = 0; j < height.kernel; ++j) {
        in_lines[i * height.kernel + j] = within(in_plane, height, source_of(height, y, j));
      }
    }
    for (int64_t x = first_x; x < width.output && first < end;) {
      for (int64_t k = 0; k < width.kernel; ++k) {
        const int64_t source = source_of(width, x, k);
        for (int64_t i = 0; i < lines; ++i) {
          sources[i * width.kernel + k] = within(in_lines[i], width, source);
        }
      }
      const int64_t count =
          x >= interior_begin && x < interior_end ? std::min(interior_end - x, end - first) : 1;
      visit({first, count, sources, width.stride});
      first += count;
      x += count;
    }
  }
}

}  // namespace samebits
