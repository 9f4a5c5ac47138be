// Convolutions: ONNX's, which take any weights, and the fused ones that passes make of them.
#include "samebits/nodes/convolution.h"

#include "samebits/base/interrupt.h"
#include "samebits/nodes/codes.h"
#include "samebits/nodes/operator.h"
#include "samebits/nodes/weights.h"
#include "samebits/nodes/window_settings.h"
#include "samebits/ops/conv/convolution.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

using Input = ConvolutionInput;

bool is_transposed(const Node& node) {
  return node.op == "ConvTranspose" || node.attributes.contains("transposed");
}
int64_t groups_of(const Node& node) { return node.attributes.integer("group", 1); }

bool has_only(const Node& node, const char* attribute, int64_t usual) {
  const Ints* list = node.attributes.find_as<Ints>(attribute);
  return list == nullptr || std::ranges::count(*list, usual) == std::ssize(*list);
}

WindowSettings settings_of(const Node& node, const Shape& weight) {
  return {node.attributes, weight.slice(2, weight.rank()), is_transposed(node)};
}

// Checks the weight against the input's channels, and returns the output's.
Dim output_channels(const Node& node, const Dim& channels, const Dims& weight) {
  const int64_t groups = groups_of(node);
  if (groups < 1 ||
      (weight[0].is_constant() && (weight[0].value() % groups != 0 || weight[0] == 0))) {
    throw ValueError("the weight has shape ", weight, " and there are ", groups,
                     " groups; its first axis must be a positive multiple of their number");
  }
  const Dim wanted = is_transposed(node) ? weight[0] : weight[1] * groups;
  if (channels.is_constant() && wanted.is_constant() && channels != wanted) {
    throw ValueError("the input has ", channels, " channels, and a weight of shape ", weight,
                     groups == 1 ? "" : concat(" in ", groups, " groups"), " needs ", wanted);
  }
  return is_transposed(node) ? weight[1] * groups : weight[0];
}

Dims output_sizes(const Node& node, const Dims& sizes, const Dims& weight) {
  const std::optional<Shape> known = concrete(weight);
  return known ? settings_of(node, *known).output_sizes(sizes) : unknown_dims(std::ssize(sizes));
}

void check_ranks(const Inference& node) {
  if (node.rank(0) < 3 || node.rank(0) != node.rank(1)) {
    throw ValueError("the input has shape ", node.shape(0), " and the weight ", node.shape(1),
                     "; both need two axes and then the kernel's");
  }
}

void convolution_shapes(Inference& node) {
  check_ranks(node);
  const Dims& input = node.shape(0);
  const Dim channels = output_channels(node.node, input[1], node.shape(1));
  Dims& shape = node.output().shape.emplace(
      output_sizes(node.node, slice(input, 2, node.rank(0)), node.shape(1)));
  shape.insert(shape.begin(), {input[0], channels});
  if (node.node.op == "ConvInteger") {
    check_one_or(node, 2, 1);
    check_one_or(node, 3, channels);
  } else if (node.has(2) &&
             (node.rank(2) != 1 || (concrete(node.shape(2)) && channels.is_constant() &&
                                    node.shape(2)[0] != channels))) {
    throw ValueError("the bias has shape ", node.shape(2), "; it must be ", Dims{channels});
  }
}

void fused_shapes(Inference& node) {
  const Dims& input = node.shape(Input::kImages);
  const int axes = node.rank(Input::kWeight) - 2;
  if (axes > 0) {
    check_ranks(node);
  } else if (input.empty()) {
    throw ValueError("its input is a scalar, and cannot be multiplied by a matrix");
  }
  const int first = node.rank(Input::kImages) - 1 - axes;
  const Dim channels = output_channels(node.node, input.back(), node.shape(Input::kWeight));
  Dims& shape = node.output().shape.emplace(
      output_sizes(node.node, slice(input, first, first + axes), node.shape(Input::kWeight)));
  shape.insert(shape.begin(), input.begin(), input.begin() + first);
  shape.push_back(channels);
  if (node.has(Input::kResidual)) {
    unify(product(shape), product(node.shape(Input::kResidual)));
  }
  check_one_or(node, Input::kScale, input[0]);
  check_one_or(node, Input::kZeroPoint, input[0]);
}

DType fused_dtype(const Inference& node) {
  if (node.node.attributes.contains("output_grid")) {
    return DType::kUInt8;
  }
  return node.node.attributes.contains("sums") ? DType::kInt32 : DType::kFloat32;
}

struct PackedLayer {
  WindowSettings settings;
  int window_axes;
  Convolution convolution;
  Tensor bias;
  std::optional<Requantizer> requantizer;
};

// The filters as they are stored, if they are a weight that a Convolution can keep so small.
const QTensor* stored_filters(const Call& call) {
  const ValueInfo* value =
      call.weights != nullptr ? &(*call.weights)[call.node.input(Input::kWeight)] : nullptr;
  const bool fits = value != nullptr && value->weight && !value->is_transposed &&
                    !value->weight->granularity().tile_size &&
                    has_scales_by(*value, is_transposed(call.node) ? 1 : 0);
  return fits ? value->weight.get() : nullptr;
}

Convolution pack_filters(const Call& call, const Tensor& weight, const QTensor* stored) {
  const int64_t groups = groups_of(call.node);
  const Tensor filters = filters_of(call.context.pool, weight, groups, is_transposed(call.node));
  if (stored != nullptr) {
    return {call.context, filters, *stored, groups, Images::kFloats};
  }
  if (filters.dtype() == DType::kFloat32) {
    return {call.context, filters, groups};
  }
  const Quantization quantization = filter_quantization(filters, call.input(Input::kWeightScale),
                                                        call.input(Input::kWeightZeroPoint));
  Convolution convolution(call.context, filters, quantization, groups, Images::kCodes);
  // Filters that come with each run would not repay their transform.
  if (call.weights != nullptr && suits_winograd(call.context.kernels, call.node, weight.shape())) {
    convolution.add_winograd(call.context, filters, quantization);
  }
  return convolution;
}

Prepared prepare_fused(const Call& call) {
  const QTensor* stored = stored_filters(call);
  const Tensor filters =
      stored != nullptr ? stored->codes()
      : call.weights == nullptr
          ? call.input(Input::kWeight)
          : elements_of(call.context, (*call.weights)[call.node.input(Input::kWeight)]);
  const Shape& weight = filters.shape();
  auto layer = std::make_shared<PackedLayer>(PackedLayer{settings_of(call.node, weight),
                                                         weight.rank() - 2,
                                                         pack_filters(call, filters, stored),
                                                         {},
                                                         {}});
  const Convolution& convolution = layer->convolution;
  const Tensor& bias = call.input(Input::kBias);
  const auto* scale = call.input(Input::kScale).data<float>();
  if (call.node.attributes.contains("output_grid")) {
    layer->requantizer.emplace(*scale, convolution.scales(), bias,
                               grid_of(call.node, "output_grid"), convolution.largest_sum());
  } else if (bias && bias.dtype() == DType::kInt32) {
    layer->bias = Tensor(DType::kFloat32, {bias.count()});
    for (int64_t i = 0; i < bias.count(); ++i) {
      layer->bias.data<float>()[i] =
          static_cast<float>(bias.data<int32_t>()[i]) * (*scale * convolution.scales()[i]);
    }
  } else if (bias) {
    layer->bias = bias.clone();
  }
  return {layer, {Input::kWeight, Input::kBias, Input::kWeightScale, Input::kWeightZeroPoint}};
}

ProductOutput output_of(const Call& call, const PackedLayer& layer) {
  const int64_t stride = layer.convolution.outputs();
  if (layer.requantizer) {
    return {call.output().data<uint8_t>(), stride, *layer.requantizer};
  }
  if (call.output().dtype() == DType::kInt32) {
    return {call.output().data<int32_t>(), stride};
  }
  const Attributes& attributes = call.node.attributes;
  return ProductOutput(
      {layer.bias.data<float>(),
       call.input(Input::kResidual).data<float>(),
       static_cast<Unary>(attributes.integer("activation", 0)),
       call.output().data<float>(),
       stride,
       {attributes.real("low", Bounds().low), attributes.real("high", Bounds().high)}});
}

void run_fused(const Call& call) {
  const auto& layer = *static_cast<const PackedLayer*>(call.prepared);
  const Tensor& images = call.input(Input::kImages);
  const int first = images.rank() - 1 - layer.window_axes;
  const Window window = layer.settings.window(images.shape().count(0, first),
                                              images.shape().slice(first, images.rank() - 1));
  const PixelRange pixels{call.first_row, call.output().count() / layer.convolution.outputs(),
                          call.first_input_row};
  if (images.dtype() == DType::kFloat32) {
    layer.convolution.run(call.context.pool, window, images.data<float>(),
                          output_of(call, layer).floats(), pixels);
    return;
  }
  const Tensor& scale = call.input(Input::kScale);
  const Tensor& zero_point = call.input(Input::kZeroPoint);
  thread_local Reentrant<std::vector<RowQuantization>> reused;
  std::vector<RowQuantization>& parameters = reused.get();
  parameters.clear();
  for (int64_t i = 0; i < zero_point.count(); ++i) {
    parameters.push_back(
        {scale ? scale.data<float>()[i % scale.count()] : 1, zero_point.data<uint8_t>()[i]});
  }
  layer.convolution.run(call.context.pool, window, {images.data<uint8_t>(), parameters},
                        output_of(call, layer), pixels);
}

// For weights that are known only at run time. It moves the channels and packs the filters in
// every run, which passes do once at load for constant weights.
void run_unfused(const Call& call) {
  const bool is_integer = call.node.op == "ConvInteger";
  const int rank = call.input(0).rank();
  const Shape order = channels_last_order(rank);
  Tensor images = transpose(call.context.pool, call.input(0), order);
  std::array<const Tensor*, Input::kCount> inputs{&images, &call.input(1)};
  Tensor zero_point;
  if (is_integer) {
    zero_point = unsigned_codes(call.input(2) ? call.input(2) : Tensor::zeros(images.dtype(), {}));
    images = unsigned_codes(images);
    inputs[Input::kZeroPoint] = &zero_point;
    inputs[Input::kWeightZeroPoint] = &call.input(3);
  } else {
    inputs[Input::kBias] = &call.input(2);
  }
  Tensor result(call.output().dtype(), permuted(call.output().shape(), order));
  const std::array<Tensor*, 1> outputs{&result};
  const Prepared prepared = prepare_fused({call.context, call.node, inputs, outputs, nullptr});
  run_fused({call.context, call.node, inputs, outputs, prepared.state.get()});
  transpose(call.context.pool, result, channels_first_order(rank), call.output());
}

double filter_size(std::span<const Shape> inputs, const Shape& output) {
  return static_cast<double>(inputs[Input::kWeight].count()) / static_cast<double>(output.back());
}

}  // namespace

bool has_plain_float_result(const Node& convolution) {
  const auto has = [&](const char* name) { return convolution.attributes.contains(name); };
  return convolution.input(Input::kResidual) == kNoValue && !has("activation") && !has("low") &&
         !has("high") && !has("sums") && !has("output_grid");
}

bool is_pointwise(const Node& convolution, const Shape& weight) {
  return weight.rank() == 2 ||
         (!is_transposed(convolution) && weight.count(2, weight.rank()) == 1 &&
          has_only(convolution, "strides", 1) && has_only(convolution, "pads", 0));
}

bool suits_winograd(const Kernels& kernels, const Node& convolution, const Shape& weight) {
  return kernels.prefers_winograd && convolution.input(Input::kZeroPoint) != kNoValue &&
         weight.rank() == 4 && weight[2] == 3 && weight[3] == 3 && groups_of(convolution) == 1 &&
         !is_transposed(convolution) && has_only(convolution, "strides", 1) &&
         has_only(convolution, "dilations", 1) && Winograd::takes_filters(weight[0], weight[1]);
}

std::optional<Window> depthwise_window(const Node& convolution, const Shape& images,
                                       const Shape& weight) {
  const bool fits = weight.rank() == 4 && !is_transposed(convolution) && weight[1] == 1 &&
                    weight[0] == images.back() && weight[0] >= kPanelColumns &&
                    weight.count(2, 4) <= kBlockRows;
  return fits
             ? std::optional(settings_of(convolution, weight).window(images[0], images.slice(1, 3)))
             : std::nullopt;
}

Shape channels_last_order(int rank) {
  Shape order{0};
  for (int axis = 2; axis < rank; ++axis) {
    order.push_back(axis);
  }
  order.push_back(1);
  return order;
}

Shape channels_first_order(int rank) {
  Shape order{0, rank - 1};
  for (int axis = 1; axis < rank - 1; ++axis) {
    order.push_back(axis);
  }
  return order;
}

void add_convolution_operators(OperatorTable& table) {
  constexpr std::string_view kAttributes = "auto_pad dilations group kernel_shape pads strides";
  table.add(
      "Conv", 2, 3, float32_only, convolution_shapes, run_unfused,
      {.attributes = kAttributes, .weight_input = 1, .is_convolution = true, .is_layer = true});
  table.add("ConvInteger", 2, 4, integer_product_dtype, convolution_shapes, run_unfused,
            {.attributes = kAttributes, .is_convolution = true, .is_quantized = true});
  table.add("ConvTranspose", 2, 3, float32_only, convolution_shapes, run_unfused,
            {.attributes =
                 "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
             .weight_input = 1,
             .is_convolution = true,
             .is_layer = true});
  table.add("Convolution", 2, Input::kCount, fused_dtype, fused_shapes, run_fused,
            {.fused = true,
             .prepare = prepare_fused,
             .weight_input = 1,
             .multiply_adds = filter_size,
             .is_convolution = true,
             .is_fused_convolution = true});
  table.add("IntegerLinear", 2, Input::kCount, fused_dtype, fused_shapes, run_fused,
            {.fused = true,
             .prepare = prepare_fused,
             .multiply_adds = filter_size,
             .is_fused_convolution = true});
}

}  // namespace samebits
