// Max and average pooling. Passes may add two things that no file can ask for: the attribute
// `channels_last`, and on an average `input_grid` and `output_grid`, with which it runs on codes.
#include "samebits/nodes/codes.h"
#include "samebits/nodes/rules.h"
#include "samebits/nodes/window_settings.h"
#include "samebits/ops/conv/window_pools.h"

namespace samebits {

namespace {

bool is_global(const Node& node) { return node.op.starts_with("Global"); }
int first_window_axis(const Node& node) {
  return node.attributes.contains("channels_last") ? 1 : 2;
}

WindowSettings settings_of(const Node& node, int axes) {
  const Ints* kernel = node.attributes.find_as<Ints>("kernel_shape");
  if (kernel == nullptr || std::ssize(*kernel) != axes) {
    throw ValueError("kernel_shape is ",
                     kernel == nullptr ? "missing" : concat('[', join(*kernel), ']'),
                     "; this input needs ", axes, " sizes");
  }
  return {node.attributes, Shape(*kernel), false};
}

constexpr auto max_dtype = like_first<one_of<DType::kFloat32, DType::kUInt8, DType::kInt8>>;

DType average_dtype(const Inference& node) {
  return node.node.attributes.contains("output_grid") ? DType::kUInt8 : float32_only(node);
}

void pool_shapes(Inference& node) {
  Dims shape = node.shape(0);
  const int axes = node.rank(0) - 2;
  if (axes < 1) {
    throw ValueError("its input has shape ", shape,
                     "; it needs a batch, channels and at least one more axis");
  }
  const int first = first_window_axis(node.node);
  const Dims sizes =
      is_global(node.node)
          ? Dims(axes, 1)
          : settings_of(node.node, axes).output_sizes(slice(shape, first, first + axes));
  std::copy(sizes.begin(), sizes.end(), shape.begin() + first);
  for (ValueInfo& output : node.outputs) {
    output.shape = shape;
  }
}

// When the channels come first, each channel is pooled as a sample of its own.
Pooling pooling_of(const Call& call) {
  const Shape& shape = call.input(0).shape();
  const int first = first_window_axis(call.node);
  const Shape sizes = shape.slice(first, first + shape.rank() - 2);
  Window window{shape.count(0, first)};
  if (is_global(call.node)) {
    window.axes.back() = {.input = sizes.count(), .kernel = sizes.count()};
  } else {
    window = settings_of(call.node, sizes.rank()).window(window.samples, sizes);
  }
  // With ceil_mode a window may pass the padding. ONNX counts those taps, and PyTorch, whose models
  // must keep their meaning, does not; but it has no dilated average.
  if (std::ranges::any_of(window.axes, [](const WindowAxis& axis) { return axis.dilation > 1; })) {
    for (WindowAxis& axis : window.axes) {
      axis.pad_after += axis.stride;
    }
  }
  return {window, first == 1 ? shape.back() : 1,
          call.node.attributes.integer("count_include_pad", 0) != 0};
}

// Renumbers a pixel for `storage_order`, in which a sample's first axis varies fastest.
int64_t column_major(const Window& window, int64_t pixel) {
  int64_t rest = pixel % window.input_pixels();
  int64_t index = 0;
  for (auto axis = window.axes.rbegin(); axis != window.axes.rend(); ++axis) {
    index = index * axis->input + rest % axis->input;
    rest /= axis->input;
  }
  return pixel - pixel % window.input_pixels() + index;
}

void run_max(const Call& call) {
  const Pooling pooling = pooling_of(call);
  int64_t* sources = call.outputs.size() > 1 ? call.outputs[1]->data<int64_t>() : nullptr;
  max_pool(call.context, pooling, call.input(0), call.output(), sources);
  if (sources != nullptr && call.node.attributes.integer("storage_order", 0) != 0) {
    for (int64_t& source : std::span(sources, call.output().count())) {
      source = source < 0 ? source : column_major(pooling.window, source);
    }
  }
}

void run_average(const Call& call) {
  if (call.output().dtype() == DType::kFloat32) {
    average_pool(call.context, pooling_of(call), call.input(0).data<float>(),
                 call.output().data<float>());
  } else {
    average_pool(call.context, pooling_of(call), call.input(0).data<uint8_t>(),
                 grid_of(call.node, "input_grid"), call.output().data<uint8_t>(),
                 grid_of(call.node, "output_grid"));
  }
}

}  // namespace

void add_pool_operators(OperatorTable& table) {
  table.add("MaxPool", 1, 1, max_dtype, pool_shapes, run_max,
            {.attributes = "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
             .max_outputs = 2,
             .further_dtypes = {DType::kInt64},
             .moves_elements = always,
             .is_pool = true});
  table.add("GlobalMaxPool", 1, 1, max_dtype, pool_shapes, run_max,
            {.moves_elements = always, .is_pool = true});
  table.add(
      "AveragePool", 1, 1, average_dtype, pool_shapes, run_average,
      {.attributes = "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
       .is_pool = true,
       .averages_codes = true});
  table.add("GlobalAveragePool", 1, 1, average_dtype, pool_shapes, run_average,
            {.is_pool = true, .averages_codes = true});
}

}  // namespace samebits
