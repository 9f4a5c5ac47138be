#include "samebits/train/convolution.h"

#include <cstring>

#include "samebits/base/float_mode.h"
#include "samebits/base/recycling.h"

namespace samebits {

namespace {

// Samples are taken a few at a time, so that their patches have about this many elements.
constexpr int64_t kPatchElements = int64_t{1} << 20;

struct Span {
  int64_t first;
  int64_t count;
};

Shape shape_of(const ConvGeometry& geometry, int64_t first, int64_t WindowAxis::*size,
               int64_t last) {
  Shape shape{first};
  for (int axis = kMaxWindowRank - geometry.rank; axis < kMaxWindowRank; ++axis) {
    shape.push_back(geometry.window.axes[axis].*size);
  }
  shape.push_back(last);
  return shape;
}

Shape as_matrix(const Shape& shape) { return {shape[0], shape.count(1, shape.rank())}; }

// The window that leads from each input pixel to the outputs that read it, with its taps reversed.
Window transposed(Window window) {
  for (WindowAxis& axis : window.axes) {
    const int64_t reach = (axis.kernel - 1) * axis.dilation;
    std::swap(axis.input, axis.output);
    std::swap(axis.stride, axis.input_dilation);
    axis.pad_before = reach - axis.pad_before;
    axis.pad_after = (axis.output - 1) * axis.stride + reach -
                     (axis.input - 1) * axis.input_dilation - axis.pad_before;
  }
  return window;
}

// An operand of these values, whose row r has the scale and zero point of source's row row_of(r).
template <typename RowOf>
QTensor with_parameters_of(const QTensor& source, const Tensor& values, RowOf row_of) {
  if (source.format().is_plain()) {
    return QTensor::of_floats(values);
  }
  Tensor scale(DType::kFloat32, {values.shape()[0]});
  Tensor zero_point(DType::kInt8, scale.shape());
  for (int64_t row = 0; row < scale.count(); ++row) {
    const int64_t from = row_of(row);
    scale.data<float>()[row] = source.scale().data<float>()[from];
    zero_point.data<int8_t>()[row] = source.zero_point().data<int8_t>()[from];
  }
  return byte_codes(source.format(), values, scale, zero_point);
}

// A row for each output pixel of these samples: its taps, each with these of the channels.
QTensor gather_patches(const Context& context, const QTensor& images, const Window& window,
                       Span samples, Span channels, int64_t all_channels) {
  const int64_t pixels = window.output_pixels();
  const int64_t taps = window.taps();
  const int64_t rows = samples.count * pixels;
  Tensor patches(images.format().unpacked, {rows, taps * channels.count});
  const int64_t item = size_of(patches.dtype());
  const int64_t bytes = channels.count * item;
  const int64_t base = samples.first * pixels;
  const std::byte* source = images.storage().data() + channels.first * item;
  const auto gather = [&](const WindowRun& run) {
    const auto* zeros = images.zero_point().data<int8_t>();
    const int blank = zeros == nullptr ? 0 : static_cast<uint8_t>(zeros[run.first / pixels]);
    std::byte* to = patches.data() + (run.first - base) * taps * bytes;
    for (int64_t index = 0; index < run.count; ++index) {
      for (int64_t tap = 0; tap < taps; ++tap, to += bytes) {
        if (run.taps[tap] < 0) {
          std::memset(to, blank, bytes);
        } else {
          std::memcpy(to, source + (run.taps[tap] + index * run.step) * all_channels * item, bytes);
        }
      }
    }
  };
  context.pool.for_ranges(rows, patches.shape()[1], [&](int64_t begin, int64_t end) {
    window.for_each_run(base + begin, base + end, gather);
  });
  return with_parameters_of(images, patches,
                            [&](int64_t row) { return samples.first + row / pixels; });
}

// `filters_of(group)` has a row for each of the group's outputs.
Tensor convolve(const Context& context, const QTensor& images, const ConvGeometry& geometry,
                FunctionRef<Factor(int64_t)> filters_of, const Tensor& memory) {
  Tensor output = floats_in(memory, geometry.output_shape());
  if (output.count() == 0) {
    return output;
  }
  const Window& window = geometry.window;
  const int64_t channels = geometry.channels / geometry.groups;
  const int64_t outputs = geometry.outputs / geometry.groups;
  const int64_t sample_elements = window.output_pixels() * window.taps() * channels;
  const int64_t step = kPatchElements / std::max<int64_t>(sample_elements, 1) + 1;
  for_each_group(context, geometry.groups, [&](int64_t group) {
    for (int64_t sample = 0; sample < window.samples; sample += step) {
      const QTensor patches =
          gather_patches(context, images, window, {sample, std::min(step, window.samples - sample)},
                         {group * channels, channels}, geometry.channels);
      const int64_t corner = sample * window.output_pixels() * geometry.outputs + group * outputs;
      multiply(context, Factor::of(patches), filters_of(group), output.data<float>() + corner,
               geometry.outputs);
    }
  });
  return output;
}

// From [group][output][tap][channel] to a row of channels for each [group][reversed tap][output].
QTensor reverse_filters(const QTensor& filters, const ConvGeometry& geometry) {
  const int64_t taps = geometry.window.taps();
  const int64_t outputs = geometry.outputs / geometry.groups;
  const int64_t channels = geometry.channels / geometry.groups;
  const int64_t rows = geometry.outputs * taps;
  const auto output_of = [&](int64_t row) {
    return row / (taps * outputs) * outputs + row % outputs;
  };
  Tensor reversed(filters.format().unpacked, {rows, channels});
  const int64_t bytes = channels * size_of(reversed.dtype());
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t tap = taps - 1 - row / outputs % taps;
    std::memcpy(reversed.data() + row * bytes,
                filters.storage().data() + (output_of(row) * taps + tap) * bytes, bytes);
  }
  return with_parameters_of(filters, reversed, output_of);
}

Tensor image_gradient(const Context& context, const BackwardPass& pass,
                      const ConvGeometry& geometry) {
  const Shape matrix = as_matrix(geometry.output_shape());
  GradientFactors factors(context, pass, as_matrix(geometry.filter_shape()), {matrix[1]});
  const auto fold = [&](int64_t sample, int64_t /*one*/, float* to) {
    const float* from = pass.output_gradient.data<float>() + sample * matrix[1];
    for (int64_t at = 0; at < matrix[1]; at += geometry.outputs) {
      context.kernels.binary(Binary::kMul, from + at, 1, factors.folded_scales(), 1,
                             geometry.outputs, to + at);
    }
  };
  if (factors.folded_scales() != nullptr) {
    factors.set_gradient(RowSource{matrix[0], matrix[1], 1, fold});
  } else {
    factors.set_gradient(pass.output_gradient.reshaped(matrix));
  }
  const QTensor filters = reverse_filters(factors.other().front().values, geometry);
  const int64_t depth = filters.shape()[0] / geometry.groups;
  return convolve(
      context, factors.gradient().front().values,
      {transposed(geometry.window), geometry.rank, geometry.outputs, geometry.channels,
       geometry.groups},
      [&](int64_t group) { return Factor::transposed(filters).with_depth(group * depth, depth); },
      pass.result);
}

Tensor filter_gradient(const Context& context, const BackwardPass& pass,
                       const ConvGeometry& geometry) {
  const Window& window = geometry.window;
  const int64_t rows = window.samples * window.output_pixels();
  GradientFactors factors(context, pass, as_matrix(geometry.image_shape()), {rows});
  const float* scales = factors.folded_scales();
  std::vector<float> repeated;
  for (int64_t sample = 0; scales != nullptr && sample < window.samples; ++sample) {
    repeated.insert(repeated.end(), window.output_pixels(), scales[sample]);
  }
  factors.set_transposed_gradient(rows, geometry.outputs,
                                  scales != nullptr ? repeated.data() : nullptr);
  const int64_t channels = geometry.channels / geometry.groups;
  const int64_t outputs = geometry.outputs / geometry.groups;
  const int64_t columns = window.taps() * channels;
  Tensor result = floats_in(pass.result, geometry.filter_shape());
  for_each_group(context, geometry.groups, [&](int64_t group) {
    const QTensor patches =
        gather_patches(context, factors.other().front().values, window, {0, window.samples},
                       {group * channels, channels}, geometry.channels);
    multiply(
        context, Factor::of(factors.gradient().front().values).with_rows(group * outputs, outputs),
        Factor::transposed(patches), result.data<float>() + group * outputs * columns, columns);
  });
  return result;
}

void check_geometry(const ConvGeometry& geometry, const Rule& rule) {
  if (rule.tile_size != 0 || rule.bwd_weight_grad_tile_size != 0 || is_rotated(rule)) {
    throw ValueError("a convolution has no tiles, so its rule cannot have a tile size or rotate");
  }
  if (geometry.groups < 1 || geometry.channels % geometry.groups != 0 ||
      geometry.outputs % geometry.groups != 0) {
    throw ValueError("the ", geometry.groups, " groups do not divide ", geometry.channels,
                     " channels and ", geometry.outputs, " outputs");
  }
  for (const WindowAxis& axis : geometry.window.axes) {
    if (std::min({axis.kernel, axis.stride, axis.dilation, axis.input_dilation}) < 1) {
      throw ValueError("a convolution's kernel, strides and dilations must be at least 1");
    }
  }
}

}  // namespace

ConvGeometry ConvGeometry::of(const Shape& lhs, const Shape& rhs, std::span<const int64_t> steps) {
  constexpr int64_t kStepsOfAxis = 5;
  const int rank = lhs.rank() - 2;
  if (rank < 1 || rank > kMaxWindowRank || rhs.rank() != lhs.rank() ||
      std::ssize(steps) != 1 + kStepsOfAxis * rank) {
    throw ValueError("the shapes ", lhs, " and ", rhs, " are no convolution of 1 to ",
                     kMaxWindowRank, " spatial axes");
  }
  ConvGeometry geometry{{.samples = lhs[0]}, rank, lhs.back(), rhs[0], steps[0]};
  for (int index = 0; index < rank; ++index) {
    const int64_t* own = &steps[1 + kStepsOfAxis * index];
    WindowAxis& axis = geometry.window.axes[kMaxWindowRank - rank + index];
    axis = {lhs[1 + index], 0, rhs[1 + index], own[0], own[1], own[2], own[3], own[4]};
    const int64_t spread = axis.input > 0 ? (axis.input - 1) * axis.input_dilation + 1 : 0;
    const int64_t room =
        spread + axis.pad_before + axis.pad_after - (axis.kernel - 1) * axis.dilation - 1;
    axis.output = room < 0 || axis.stride < 1 ? 0 : room / axis.stride + 1;
  }
  return geometry;
}

Shape ConvGeometry::image_shape() const {
  return shape_of(*this, window.samples, &WindowAxis::input, channels);
}

Shape ConvGeometry::filter_shape() const {
  return shape_of(*this, outputs, &WindowAxis::kernel, channels / groups);
}

Shape ConvGeometry::output_shape() const {
  return shape_of(*this, window.samples, &WindowAxis::output, outputs);
}

ForwardPass conv_forward(const Context& context, const Tensor& lhs, const Tensor& rhs,
                         const ConvGeometry& geometry, const Rule& rule, const Tensor& act_range,
                         const ForwardMemory& memory) {
  const StandardFloatMode mode;
  const RecyclingScope recycling;
  check_geometry(geometry, rule);
  check_floats(rhs, geometry.filter_shape(), "rhs");
  const Operand filters =
      quantize_operand(context, rhs.reshaped(as_matrix(rhs.shape())),
                       OperandRule::of_forward(rule, Side::kRhs), memory.rhs_codes);
  return conv_forward(context, lhs, filters, geometry, rule, act_range, memory);
}

ForwardPass conv_forward(const Context& context, const Tensor& lhs, const Operand& filters,
                         const ConvGeometry& geometry, const Rule& rule, const Tensor& act_range,
                         const ForwardMemory& memory) {
  const StandardFloatMode mode;
  const RecyclingScope recycling;
  check_geometry(geometry, rule);
  check_floats(lhs, geometry.image_shape(), "lhs");
  if (filters.values.shape() != as_matrix(geometry.filter_shape())) {
    throw ValueError("the input has ", geometry.channels,
                     " channels, which the filters do not fit");
  }
  ForwardPass pass{
      {},
      quantize_operand(context, lhs.reshaped(as_matrix(lhs.shape())),
                       OperandRule::of_forward(rule, Side::kLhs, act_range), memory.lhs_codes),
      filters};
  const QTensor images = alike_to(context, pass.lhs.values, &filters.values.format());
  const QTensor weights = alike_to(context, filters.values, rule.act_format);
  const int64_t outputs = geometry.outputs / geometry.groups;
  const auto filters_of = [&](int64_t group) {
    return Factor::of(weights).with_rows(group * outputs, outputs);
  };
  pass.output = convolve(context, images, geometry, filters_of, memory.output);
  return pass;
}

Tensor conv_backward(const Context& context, const BackwardPass& pass,
                     const ConvGeometry& geometry) {
  const StandardFloatMode mode;
  const RecyclingScope recycling;
  check_geometry(geometry, pass.rule);
  check_floats(pass.output_gradient, geometry.output_shape(), "the gradient");
  Tensor result = pass.side == Side::kLhs ? image_gradient(context, pass, geometry)
                                          : filter_gradient(context, pass, geometry);
  clip_gradient(context, pass.mask, result);
  return result;
}

}  // namespace samebits
