// Resize: works out where each output position lies in the input, then copies or interpolates.
#include <cmath>

#include "samebits/nodes/rules.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/media/interpolate.h"
#include "samebits/ops/media/remap.h"

namespace samebits {

namespace {

constexpr float kDefaultCubicA = -0.75F;
// Up to here, float32 still resolves a coordinate to a small fraction of a position.
constexpr double kLargestFloatCoordinate = 0x1p18;

enum ResizeInput : uint8_t { kData, kRegion, kScales, kSizes };
enum class Mode : uint8_t { kNearest, kLinear, kCubic };
enum class Rounding : uint8_t { kHalfDown, kHalfUp, kDown, kUp };
enum class Aspect : uint8_t { kStretch, kNotLarger, kNotSmaller };
enum class Alignment : uint8_t {
  kHalfPixel,
  kHalfPixelSymmetric,
  kPytorchHalfPixel,
  kCorners,
  kAsymmetric,
  kCrop
};

struct Settings {
  explicit Settings(const Node& node)
      : mode(choice_of<Mode>(node, "mode", {"nearest", "linear", "cubic"})),
        rounding(choice_of<Rounding>(node, "nearest_mode",
                                     {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
        aspect(choice_of<Aspect>(node, "keep_aspect_ratio_policy",
                                 {"stretch", "not_larger", "not_smaller"})),
        alignment(choice_of<Alignment>(node, "coordinate_transformation_mode",
                                       {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                                        "align_corners", "asymmetric", "tf_crop_and_resize"})) {}

  Mode mode;
  Rounding rounding;
  Aspect aspect;
  Alignment alignment;
};

// A fraction, so that a scale which comes from two sizes is exact.
struct Scale {
  double value() const { return to / from; }

  double to = 1;
  double from = 1;
};

struct Axis {
  int64_t size;
  int64_t length;
  Scale scale = {};
  double region_start = 0;
  double region_end = 1;
};

Ints resized_axes(const Node& node, int rank) {
  const Ints* given = node.attributes.find_as<Ints>("axes");
  Ints axes = given != nullptr ? *given : identity_map(rank);
  mark_axes(axes, rank);
  for (int64_t& axis : axes) {
    axis = normalize_axis(axis, rank);
  }
  return axes;
}

// The one scale that keeps the aspect ratio.
Scale common_scale(Aspect aspect, const Shape& shape, const Ints& axes, const int64_t* sizes) {
  Scale common;
  for (size_t i = 0; i < axes.size(); ++i) {
    const Scale own{static_cast<double>(sizes[i]), static_cast<double>(shape[axes[i]])};
    if (i == 0 || (own.value() < common.value()) == (aspect == Aspect::kNotLarger)) {
      common = own;
    }
  }
  return common;
}

DType resize_dtype(const Inference& node) {
  const DType dtype = node.input(kData).dtype;
  if (Settings(node.node).mode != Mode::kNearest) {
    node.expect(kData, {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8,
                        DType::kUInt8, DType::kInt16, DType::kUInt16});
  }
  node.expect(kRegion, {DType::kFloat32, DType::kFloat64, DType::kFloat16});
  node.expect(kScales, {DType::kFloat32});
  node.expect(kSizes, {DType::kInt64});
  return dtype;
}

// Opset 11 passes an empty tensor for an input that it leaves out.
bool is_given(const Inference& node, size_t index) {
  return node.has(index) && product(node.shape(index)) != 0;
}

void expect_entries(const Inference& node, size_t index, const char* name, int64_t count) {
  if (!node.has(index)) {
    throw ValueError("the input ", name, " is missing");
  }
  if (concrete(node.shape(index)) && node.shape(index) != Dims{count}) {
    throw ValueError("the input ", name, " has shape ", node.shape(index),
                     "; it must be a list of ", count);
  }
}

// The product is rounded to float32, as in ONNX Runtime: 0.7 of 10 is 7.
Dim scaled_size(const Dim& size, float scale) {
  if (!(scale > 0) || std::isinf(scale)) {
    throw ValueError("a scale is ", scale, "; it must be positive and finite");
  }
  if (std::floor(scale) == scale) {
    return size * convert<int64_t>(scale);
  }
  return size.is_constant() ? convert<int64_t>(static_cast<float>(size.value()) * scale)
                            : Dim::unknown();
}

Dims lengths_from_scales(const Inference& node, const Ints& axes) {
  expect_entries(node, kScales, "scales", std::ssize(axes));
  const Tensor& scales = node.input(kScales).constant;
  Dims lengths = unknown_dims(std::ssize(axes));
  for (size_t i = 0; scales && i < axes.size(); ++i) {
    lengths[i] = scaled_size(node.shape(kData)[axes[i]], scales.data<float>()[i]);
  }
  return lengths;
}

Dims lengths_from_sizes(const Inference& node, const Ints& axes, Aspect aspect) {
  expect_entries(node, kSizes, "sizes", std::ssize(axes));
  Dims lengths = unknown_dims(std::ssize(axes));
  if (aspect == Aspect::kStretch) {
    return node.elements(kSizes).value_or(lengths);
  }
  const std::optional<Shape> shape = concrete(node.shape(kData));
  const std::optional<Ints> sizes = node.integers(kSizes);
  if (shape && sizes) {
    const Scale scale = common_scale(aspect, *shape, axes, sizes->data());
    for (size_t i = 0; i < axes.size(); ++i) {
      const auto size = static_cast<double>((*shape)[axes[i]]);
      lengths[i] = convert<int64_t>(std::floor(size * scale.to / scale.from + 0.5));
    }
  }
  return lengths;
}

void resize_shapes(Inference& node) {
  const Settings settings(node.node);
  const Ints axes = resized_axes(node.node, node.rank(kData));
  if (settings.alignment == Alignment::kCrop) {
    expect_entries(node, kRegion, "roi", 2 * std::ssize(axes));
  }
  const bool has_both = is_given(node, kScales) && is_given(node, kSizes);
  if (has_both && concrete(node.shape(kScales)) && concrete(node.shape(kSizes))) {
    throw ValueError("it has both scales and sizes, and takes one of them");
  }
  Dims lengths = unknown_dims(std::ssize(axes));
  if (!has_both) {
    lengths = is_given(node, kSizes) ? lengths_from_sizes(node, axes, settings.aspect)
                                     : lengths_from_scales(node, axes);
  }
  Dims& shape = node.output().shape.emplace(node.shape(kData));
  for (size_t i = 0; i < axes.size(); ++i) {
    shape[axes[i]] = lengths[i];
  }
}

std::vector<Axis> describe_axes(const Call& call, const Settings& settings) {
  const Shape& shape = call.input(kData).shape();
  const Ints resized = resized_axes(call.node, shape.rank());
  const Tensor& sizes = call.input(kSizes);
  std::vector<Axis> axes;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    axes.push_back({shape[axis], call.output().shape()[axis]});
  }
  for (size_t i = 0; i < resized.size(); ++i) {
    Axis& axis = axes[resized[i]];
    if (sizes.count() <= 0) {
      axis.scale.to = call.input(kScales).data<float>()[i];
    } else if (settings.aspect == Aspect::kStretch) {
      axis.scale = {static_cast<double>(axis.length), static_cast<double>(axis.size)};
    } else {
      axis.scale = common_scale(settings.aspect, shape, resized, sizes.data<int64_t>());
    }
    if (settings.alignment == Alignment::kCrop) {
      const Tensor region = cast(call.context.pool, call.input(kRegion), DType::kFloat64);
      axis.region_start = region.data<double>()[i];
      axis.region_end = region.data<double>()[resized.size() + i];
    }
  }
  return axes;
}

double coordinate_of(Alignment alignment, const Axis& axis, int64_t position) {
  const auto x = static_cast<double>(position);
  const auto last = static_cast<double>(axis.size - 1);
  const auto steps = static_cast<double>(axis.length - 1);
  const auto shrunk = [&](double distance) { return distance * axis.scale.from / axis.scale.to; };
  const double centred = shrunk(x + 0.5) - 0.5;
  const double width = (axis.region_end - axis.region_start) * last;
  switch (alignment) {
    case Alignment::kHalfPixel:
      return centred;
    case Alignment::kHalfPixelSymmetric:
      return centred + (last + 1 - shrunk(steps + 1)) / 2;
    case Alignment::kPytorchHalfPixel:
      return steps == 0 ? 0 : centred;
    case Alignment::kCorners:
      return steps == 0 ? 0 : x * last / steps;
    case Alignment::kAsymmetric:
      return shrunk(x);
    case Alignment::kCrop:
      break;
  }
  return axis.region_start * last + (steps == 0 ? width / 2 : x * width / steps);
}

// Scales and regions are rounded numbers, so a coordinate that is meant to be whole or a tie
// misses by a little. Rounding it to float32 mends that.
double snapped(double coordinate) {
  return std::abs(coordinate) < kLargestFloatCoordinate ? static_cast<float>(coordinate)
                                                        : coordinate;
}

bool is_cropped_away(Alignment alignment, const Axis& axis, double coordinate) {
  return alignment == Alignment::kCrop &&
         !(coordinate >= 0 && snapped(coordinate) <= static_cast<double>(axis.size - 1));
}

double rounded(Rounding rounding, double coordinate) {
  if (rounding == Rounding::kHalfDown || rounding == Rounding::kUp) {
    return std::ceil(rounding == Rounding::kUp ? coordinate : coordinate - 0.5);
  }
  return std::floor(rounding == Rounding::kDown ? coordinate : coordinate + 0.5);
}

AxisMap nearest_positions(const Settings& settings, const Axis& axis) {
  AxisMap map(axis.length, kOutside);
  for (int64_t i = 0; i < axis.length; ++i) {
    const double coordinate = coordinate_of(settings.alignment, axis, i);
    if (!is_cropped_away(settings.alignment, axis, coordinate)) {
      map[i] = std::clamp<int64_t>(
          convert<int64_t>(rounded(settings.rounding, snapped(coordinate))), 0, axis.size - 1);
    }
  }
  return map;
}

// The last axis is resized first. It is the slowest to interpolate, and an image that is being
// enlarged still has its fewest rows at that point.
std::vector<AxisSampling> sample_axes(const Call& call, Alignment alignment,
                                      const std::vector<Axis>& axes) {
  const bool antialias = call.node.attributes.integer("antialias", 0) != 0;
  std::vector<AxisSampling> samplings;
  for (auto index = static_cast<int>(axes.size()) - 1; index >= 0; --index) {
    const Axis& axis = axes[index];
    AxisSampling sampling{index, {}, antialias ? std::min(axis.scale.value(), 1.0) : 1};
    bool moves = axis.length != axis.size || sampling.sharpness != 1;
    for (int64_t i = 0; i < axis.length; ++i) {
      const double coordinate = coordinate_of(alignment, axis, i);
      sampling.coordinates.push_back(is_cropped_away(alignment, axis, coordinate) ? 0 : coordinate);
      moves = moves || coordinate != static_cast<double>(i);
    }
    if (moves) {
      samplings.push_back(std::move(sampling));
    }
  }
  return samplings;
}

// Other dtypes go through float32, which holds them exactly.
void interpolate_any(const Call& call, Mode mode, std::span<const AxisSampling> samplings,
                     Tensor& output) {
  const Attributes& attributes = call.node.attributes;
  const Filter filter{mode == Mode::kCubic, attributes.real("cubic_coeff_a", kDefaultCubicA),
                      attributes.integer("exclude_outside", 0) != 0};
  if (output.dtype() == DType::kFloat32) {
    interpolate(call.context, call.input(kData), filter, samplings, output);
    return;
  }
  Tensor floats(DType::kFloat32, output.shape());
  interpolate(call.context, cast(call.context.pool, call.input(kData), DType::kFloat32), filter,
              samplings, floats);
  if (is_integer(output.dtype())) {
    for (float& value : std::span(floats.data<float>(), floats.count())) {
      value = std::nearbyint(value);
    }
  }
  cast(call.context.pool, floats, output);
}

void run_resize(const Call& call) {
  if (call.input(kData).count() == 0) {
    throw ValueError("the empty tensor of shape ", call.input(kData).shape(),
                     " cannot be resized to ", call.output().shape());
  }
  const Settings settings(call.node);
  const std::vector<Axis> axes = describe_axes(call, settings);
  std::vector<AxisSampling> samplings;
  if (settings.mode != Mode::kNearest) {
    samplings = sample_axes(call, settings.alignment, axes);
  }
  if (!samplings.empty() && settings.alignment != Alignment::kCrop) {
    interpolate_any(call, settings.mode, samplings, call.output());
    return;
  }
  std::vector<AxisMap> maps;
  for (const Axis& axis : axes) {
    maps.push_back(nearest_positions(settings, axis));
  }
  Tensor source = call.input(kData);
  if (!samplings.empty()) {  // what is left for the maps is to fill in what was cropped away
    source = Tensor(source.dtype(), call.output().shape());
    interpolate_any(call, settings.mode, samplings, source);
    for (AxisMap& map : maps) {
      for (int64_t i = 0; i < std::ssize(map); ++i) {
        map[i] = map[i] == kOutside ? kOutside : i;
      }
    }
  }
  const Tensor fill = Tensor::of(call.node.attributes.real("extrapolation_value", 0));
  remap(call.context.pool, source, maps, cast(call.context.pool, fill, source.dtype()),
        call.output());
}

bool copies_nearest(const GraphBuilder& /*graph*/, const Node& node) {
  const Settings settings(node);
  return settings.mode == Mode::kNearest && settings.alignment != Alignment::kCrop;
}

}  // namespace

void add_resize_operators(OperatorTable& table) {
  table.add(
      "Resize", 1, 4, resize_dtype, resize_shapes, run_resize,
      {.attributes = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
                     "extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
       .moves_elements = copies_nearest,
       .averages_codes = true});
}

}  // namespace samebits
