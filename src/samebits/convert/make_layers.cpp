#include "samebits/convert/make_layers.h"

#include <cmath>

#include "samebits/base/float_mode.h"
#include "samebits/nodes/builder.h"
#include "samebits/ops/cast.h"
#include "samebits/train/operand.h"

namespace samebits {

namespace {

bool is_finite(const Tensor& x) {
  return std::all_of(x.data<float>(), x.data<float>() + x.count(),
                     [](float value) { return std::isfinite(value); });
}

// The layer without its weight.
StoredLayer start_layer(const FloatLayer& source) {
  const Tensor& weight = source.weight;
  if (weight.dtype() != DType::kFloat32 || weight.rank() < 2 || weight.count() == 0) {
    throw ValueError("its weight is ", weight.dtype(), weight.shape(),
                     "; it must be float32, not empty");
  }
  if (source.rule.act_static_scale && !source.act_range && source.rule.act_method.reads_data()) {
    throw ValueError("it has no static range yet; calibrate the model first");
  }
  if (!is_finite(weight) || (source.act_range && !is_finite(source.act_range))) {
    throw ValueError("its weight or a range holds NaN or infinity");
  }
  return {source.origin, source.rule, weight.shape(), nullptr,
          source.act_range ? source.act_range.clone() : Tensor()};
}

Tensor unless_empty(const std::vector<float>& vector) {
  return vector.empty() ? Tensor() : Tensor::of(vector);
}

// Shares `count` indices of the first axis.
Tensor slice_of(const Tensor& x, int64_t first, int64_t count) {
  Shape shape = x.shape();
  shape[0] = count;
  return {x.dtype(), shape, x.data() + first * (x.bytes() / x.shape()[0]), x.owner()};
}

// Training adds the tiles' products to +0, and a Linear to -0. That shows only where two scales
// multiply to 0, which takes a weight's scale this small. Offsets of zero then even it out.
bool may_give_minus_zero(const QTensor& weight) {
  const Tensor scales = weight.float_scales();
  return scales.shape()[1] > 1 &&
         std::ranges::min(std::span(scales.data<float>(), scales.count())) < 0x1p-23F;
}

}  // namespace

std::vector<StoredLayer> freeze_layers(const Context& context, const FloatLayer& source,
                                       int64_t matrices) {
  const StandardFloatMode mode;
  StoredLayer layer = start_layer(source);
  const Rotation rotation = rotation_for(source.rule, layer.depth());
  const Tensor floats =
      rotated_weight(context, rotation, source.weight.reshaped({layer.outputs(), layer.depth()}));
  layer.gain = unless_empty(rotation.gain);
  layer.signs = unless_empty(rotation.signs);
  const int64_t rows = layer.shape[0] /= matrices;
  const OperandRule rule = OperandRule::of_forward(source.rule, Side::kRhs);
  const bool is_trellis = rule.format != nullptr && rule.format->is_trellis();
  const Operand whole = quantize_operand(context, floats, is_trellis ? OperandRule() : rule);
  std::vector<StoredLayer> layers(matrices, layer);
  for (int64_t index = 0; index < matrices; ++index) {
    const auto own = [&](const Tensor& all) { return slice_of(all, index * rows, rows); };
    QTensor weight = QTensor::of_floats(own(floats));
    if (is_trellis) {
      const QTensor codes = trellis_operand(context, own(floats), *rule.format);
      weight = {
          Quantization::as_stored(*rule.format, {codes.shape(), {0, layer.depth()}}, codes.scale()),
          codes.storage()};
    } else if (rule.format != nullptr) {
      const QTensor& all = whole.values;
      if (!is_finite(all.scale())) {
        throw ValueError("its weight or a range holds NaN or infinity");
      }
      weight = from_byte_codes(byte_codes(*rule.format, own(all.codes()), own(all.scale()),
                                          own(all.zero_point()), rule.tile_size),
                               *rule.format, whole.tensor_scale);
      if (!source.has_bias && !layer.is_conv() && may_give_minus_zero(weight)) {
        layers[index].offsets = Tensor::zeros(DType::kFloat32, {rows});
      }
    }
    layers[index].weight = std::make_shared<QTensor>(weight);
  }
  return layers;
}

std::vector<StoredLayer> cure_layers(const Context& context, std::span<const FloatLayer> sources,
                                     LayerSamples samples, const Cures& cures) {
  const StandardFloatMode mode;
  Rule rule = sources.front().rule;
  const Format& format = *rule.weight_format;
  const bool is_conv = sources.front().weight.rank() > 2;
  if (rule.tile_size == 0 && (!is_conv || format.scale_table != nullptr)) {
    rule.tile_size = format.group_size;
  }
  rule.rotate = is_rotated(rule);
  if (*rule.rotate && rule.act_static_scale) {
    throw ValueError("a layer with static activations takes no rotation; set rotate=False");
  }
  // The quantizer reads its layers from a graph, of which it needs only their nodes and weights.
  Graph graph;
  std::vector<StoredLayer> stored;
  std::deque<Layer> layers;
  std::deque<LayerJob> jobs;
  std::vector<LayerJob*> group;
  for (const FloatLayer& source : sources) {
    const StoredLayer& own = stored.emplace_back(start_layer(source));
    const ValueId weight = GraphBuilder(graph).weight(
        std::make_shared<QTensor>(
            QTensor::of_floats(source.weight.reshaped({own.outputs(), own.depth()}))),
        "", true);
    Layer& layer =
        layers.emplace_back(Layer{"", "linear", {own.depth(), own.outputs()}, graph.nodes.size()});
    layer.bias_node = source.has_bias ? std::optional(layer.node) : std::nullopt;
    layer.table = source.is_table ? std::optional(layer.node) : std::nullopt;
    graph.nodes.push_back({"MatMul", "", {kNoValue, weight}, {}, {}});
    group.push_back(&jobs.emplace_back(LayerJob{layer, rule}));
    if (samples.inputs.count() > 0 && samples.inputs.shape()[1] != own.depth()) {
      throw ValueError("the data gives it ", samples.inputs.shape()[1], " channels, and it takes ",
                       own.depth());
    }
  }
  if (samples.residual_errors &&
      samples.residual_errors.shape() != Shape{samples.inputs.shape()[0], stored[0].outputs()}) {
    throw ValueError("its residual has the shape ", samples.residual_errors.shape());
  }
  quantize_layers(context, graph, group, std::move(samples), cures);
  for (size_t index = 0; index < stored.size(); ++index) {
    const QuantizedLayer& result = *jobs[index].result;
    StoredLayer& layer = stored[index];
    layer.weight = result.weight;
    // The input's tiles are the kernel's own groups, even where the weight's tiles are longer.
    const bool takes_groups = format.group_size > 0 && rule.tile_size % kGroupDepth == 0;
    layer.rule.tile_size = is_conv ? 0 : takes_groups ? kGroupDepth : rule.tile_size;
    layer.shift = unless_empty(result.smoothing.shift);
    layer.gain = unless_empty(result.rotation ? result.rotation.gain : result.smoothing.gain);
    layer.signs = unless_empty(result.rotation.signs);
    layer.offsets = unless_empty({result.offsets.begin(), result.offsets.end()});
  }
  return stored;
}

StoredLayer adopt_layer(const std::string& origin, const Rule& rule, const QTensor& weight) {
  const Format& format = weight.format();
  const auto [axis, tile_size] = weight.granularity();
  if (!format.is_integer() || format.bits > 8 || weight.has_float_zero_point() ||
      axis.value_or(0) != 0 || tile_size || weight.shape().rank() < 2 ||
      weight.shape().count() == 0) {
    throw ValueError("its weight is ", format.name, weight.shape(),
                     "; it must have integer codes of at most 8 bits, with integer zero points, "
                     "and one scale or one for each output");
  }
  StoredLayer layer{origin, rule, weight.shape(), nullptr};
  Tensor scale(DType::kFloat32, {layer.outputs(), 1});
  Tensor zero_point(format.unpacked, scale.shape());
  for (int64_t row = 0; row < layer.outputs(); ++row) {
    scale.data<float>()[row] = weight.scale_of(axis ? row : 0);
    zero_point.data<uint8_t>()[row] = static_cast<uint8_t>(weight.zero_point_of(axis ? row : 0));
  }
  layer.weight = std::make_shared<QTensor>(
      Quantization::as_stored(format, {{layer.outputs(), layer.depth()}, {0, layer.depth()}}, scale,
                              weight.has_nonzero_zero_point() ? zero_point : Tensor()),
      weight.storage());
  return layer;
}

}  // namespace samebits
