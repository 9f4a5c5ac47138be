#include "samebits/onnx/trained_layer.h"

#include <cmath>

#include "samebits/base/float_mode.h"
#include "samebits/nodes/calibrated_tiles.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/tiled.h"
#include "samebits/onnx/onnx.h"
#include "samebits/ops/strided.h"
#include "samebits/train/operand.h"

namespace samebits {

namespace {

// The kernels quantize an input by themselves, and faster, if its rule is one of these two.
std::optional<RowScaling> kernel_scaling(const OperandRule& rule) {
  const std::string_view method = rule.method.name();
  if (rule.format == nullptr || rule.format->bits != 8 || rule.is_static || !rule.channelwise ||
      rule.method.factor() != 1 || (method != "absmax" && method != "minmax")) {
    return std::nullopt;
  }
  return method == "absmax" ? RowScaling::kSymmetric : RowScaling::kAffine;
}

// Why a file cannot hold the layer; empty if it can.
std::string export_obstacle(const Rule& rule, const Tensor& act_range, bool is_conv) {
  for (const auto& [name, format] :
       {std::pair("weight_qtype", rule.weight_format), std::pair("act_qtype", rule.act_format)}) {
    if (format != nullptr && !format->is_integer()) {
      return concat(name, " '", format->name,
                    "' cannot be exported; int2 to int8 and uint2 to uint8 can");
    }
  }
  const OperandRule input = OperandRule::of_forward(rule, Side::kLhs);
  if (is_conv && rule.weight_format == nullptr) {
    return "weight_qtype is None, and a quantized convolution in a file has integer weights";
  }
  if (is_conv && input.format != nullptr && !input.is_constant() && !kernel_scaling(input)) {
    return concat("it has act_qtype '", input.format->name, "' and act_calibration_method '",
                  input.method.text(), input.channelwise ? "'" : "' and disable_channelwise_axes",
                  ", and a convolution needs act_static_scale unless each sample gets 8 bits by "
                  "'absmax' or 'minmax'");
  }
  return input.is_static && !act_range
             ? "it has no static range yet; run the model in training mode first"
             : "";
}

// Adds to each of training's codes or zero points what it was moved down by to be signed.
Tensor in_own_range(const Tensor& moved, const Format& format) {
  Tensor own(format.unpacked, moved.shape());
  const int64_t offset = (format.lowest + format.highest + 1) / 2;
  std::transform(moved.data<int8_t>(), moved.data<int8_t>() + moved.count(), own.data<uint8_t>(),
                 [offset](int8_t code) { return static_cast<uint8_t>(code + offset); });
  return own;
}

Tensor as_two_rows(const Tensor& row) {
  Tensor rows(row.dtype(), {2, row.count()});
  std::copy_n(row.data(), row.bytes(), std::copy_n(row.data(), row.bytes(), rows.data()));
  return rows;
}

}  // namespace

TrainedLayer::TrainedLayer(const Context& context, const std::string& name, Rule rule,
                           const Tensor& weight, const Tensor& bias, const Tensor& act_range,
                           std::optional<Attributes> conv)
    : name_(name.empty() ? "layer" : name),
      conv_(std::move(conv)),
      bias_(bias ? bias.clone() : bias) {
  const StandardFloatMode mode;
  const auto refuse = [&](const std::string& reason) {
    throw ValueError("cannot export the layer '", name, "': ", reason);
  };
  if (weight.dtype() != DType::kFloat32 || weight.rank() < 2 || weight.count() == 0) {
    refuse(concat("its weight is ", weight.dtype(), weight.shape(),
                  "; it must be float32, not empty"));
  }
  if (const std::string reason = export_obstacle(rule, act_range, conv_.has_value());
      !reason.empty()) {
    refuse(reason);
  }
  const int64_t depth = weight.shape().count(1, weight.rank());
  rule.tile_size = conv_ || rule.tile_size == 0 ? depth : std::min(rule.tile_size, depth);
  input_ = OperandRule::of_forward(rule, Side::kLhs, act_range);
  if (input_.format != nullptr && input_.is_constant()) {
    const QTensor any =
        quantize_operand(context, Tensor::zeros(DType::kFloat32, {1, 1}), input_).values;
    input_parameters_ = {any.scale_of(0), any.zero_point_of(0)};
  }
  quantize_weight(context, OperandRule::of_forward(rule, Side::kRhs), weight);
  const Tensor& floats = weight_->scale() ? weight_->scale() : weight;
  const std::span values(floats.data<float>(), floats.count());
  if (std::isnan(input_parameters_.scale) ||
      !std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    refuse("its weight or a range holds NaN or infinity");
  }
  // Training adds the tiles' products to +0, and Session to -0. That shows only where two scales
  // multiply to 0, which takes a weight's scale this small. A bias of zeros then evens it out.
  if (!bias_ && rule.tile_size < depth && weight_->scale() && std::ranges::min(values) < 0x1p-23F) {
    bias_ = Tensor::zeros(DType::kFloat32, {weight.shape()[0]});
  }
}

void TrainedLayer::quantize_weight(const Context& context, const OperandRule& rule,
                                   const Tensor& weight) {
  const Shape matrix{weight.shape()[0], weight.count() / weight.shape()[0]};
  if (rule.format == nullptr) {
    weight_ =
        std::make_shared<QTensor>(QTensor::of_floats(transpose(context.pool, weight, {1, 0})));
    return;
  }
  const QTensor trained = quantize_operand(context, weight.reshaped(matrix), rule).values;
  // A tile of zeros has the scale 0, which other runtimes may divide by. Any scale gives zeros.
  Tensor scale = trained.scale();
  for (int64_t group = 0; group < scale.count(); ++group) {
    float& own = scale.data<float>()[group];
    own = own != 0 ? own : group > 0 ? scale.data<float>()[group - 1] : 1;
  }
  // Other runtimes have integer kernels for int8 weights with a scale for each output.
  const bool has_int8_kernel = rule.format->bits == 8 && rule.tile_size == matrix[1] &&
                               (input_.format == nullptr || input_.is_constant() ||
                                (kernel_scaling(input_) && !trained.has_nonzero_zero_point()));
  is_transposed_ = !conv_ && !has_int8_kernel;
  const Format& format = conv_ || rule.format->bits == 8 ? trained.format() : *rule.format;
  Tensor codes = in_own_range(trained.codes(), format).reshaped(weight.shape());
  Granularity granularity{0, is_transposed_ ? std::optional(rule.tile_size) : std::nullopt};
  if (!conv_ && has_int8_kernel) {
    codes = transpose(context.pool, codes, {1, 0});
    granularity.axis = 1;
  }
  Tensor zero_point = in_own_range(trained.zero_point(), format);
  // Session takes a weight with just one scale as not being in tiles, and would multiply by it in
  // float. So a layer of one output and one tile gets that output twice, and drops the second.
  has_spare_output_ = is_transposed_ && input_.format != nullptr && scale.count() == 1;
  for (Tensor* part : {&codes, &scale, &zero_point}) {
    *part = has_spare_output_ ? as_two_rows(*part) : *part;
  }
  weight_ = std::make_shared<QTensor>(QTensor::of_codes(
      Quantization::as_stored(format, {codes.shape(), granularity}, scale, zero_point), codes));
}

// QuantizeLinear would divide by the scale, so it is given x * (1 / scale) and a scale of 1.
ValueId TrainedLayer::static_input(GraphBuilder& graph, ValueId x) const {
  const auto [scale, zero] = input_parameters_;
  x = graph.emit("Mul", {x, graph.scalar(1 / scale)});
  if (const int64_t half = int64_t{1} << (input_.format->bits - 1); input_.format->is_packed()) {
    x = graph.emit("Max", {x, graph.scalar(static_cast<float>(-half - zero))});
    x = graph.emit("Min", {x, graph.scalar(static_cast<float>(half - 1 - zero))});
  }
  const ValueId zero_point =
      graph.constant(Tensor::filled(DType::kUInt8, {}, static_cast<uint8_t>(zero + kCodeOffset)));
  const ValueId codes = graph.emit("QuantizeLinear", {x, graph.scalar(1), zero_point});
  return graph.emit("DequantizeLinear", {codes, graph.scalar(scale), zero_point});
}

Node TrainedLayer::product(GraphBuilder& graph, ValueId x) const {
  const ValueId weight = graph.weight(weight_, name_ + ".weight", is_transposed_);
  const std::optional<RowScaling> scaling = kernel_scaling(input_);
  const bool is_by_channel = weight_->scale() && !is_transposed_;
  if (scaling && conv_) {
    x = emit_quantized_samples(graph, x, *scaling);
  } else if (scaling && is_by_channel) {
    return make_linear_node("", {x, InputTiles{0, *scaling}}, {{weight}});
  } else if (scaling) {
    x = emit_round_tiles(graph, x, input_.tile_size, *scaling);
  } else if (input_.format != nullptr) {
    // Beside any other dynamic range, quantize_weight() has put the weight in tiles.
    x = is_by_channel ? static_input(graph, x) : emit_round_calibrated_tiles(graph, x, input_);
  }
  return {conv_ ? "Conv" : "MatMul", "", {x, weight}, {}, conv_.value_or(Attributes())};
}

ValueId TrainedLayer::emit(GraphBuilder& graph, ValueId x) const {
  graph.set_node_name(name_ + "/quantize");
  Node node = product(graph, x);
  node.name = name_;
  const ValueId bias = bias_ ? graph.constant(bias_, name_ + ".bias") : kNoValue;
  if (bias_ && conv_) {
    node.inputs.push_back(bias);
  }
  ValueId y = graph.emit(std::move(node), 1).front();
  graph.set_node_name(name_ + "/bias");
  if (has_spare_output_) {
    y = graph.emit("Gather", {y, graph.integers({0})}, {{"axis", int64_t{-1}}});
  }
  return bias_ && !conv_ ? graph.emit("Add", {y, bias}) : y;
}

void export_trained(const std::filesystem::path& traced, std::span<const TrainedLayer> layers,
                    const std::filesystem::path& path) {
  const StandardFloatMode mode;
  const auto emit_layer = [&](GraphBuilder& graph, const Node& node) -> std::optional<ValueId> {
    const int64_t number =
        node.op == "samebits_export.Layer" ? node.attributes.integer("number") : -1;
    return number >= 0 && number < std::ssize(layers)
               ? std::optional(layers[number].emit(graph, node.input(0)))
               : std::nullopt;
  };
  Graph graph;
  try {
    graph = read_onnx(traced, emit_layer).graph;
  } catch (const ModelError& error) {  // the traced file means nothing to the user
    throw ModelError({.action = "write", .path = path, .reason = error.fields().reason});
  }
  graph.metadata.clear();  // a framework's notes may hold this machine's paths
  write_onnx(graph, path);
}

}  // namespace samebits
