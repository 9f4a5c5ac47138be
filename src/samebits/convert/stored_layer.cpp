#include "samebits/convert/stored_layer.h"

#include <cmath>

#include "samebits/base/float_mode.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/matmul/add_product.h"
#include "samebits/ops/quantize.h"
#include "samebits/train/pass.h"

namespace samebits {

namespace {

// Each row of the matrix, as the layer's own input meets it.
void undo_preparation(const Context& context, const StoredLayer& layer, Tensor& rows) {
  turn_back(context, layer.rotation(), rows);
  for (int64_t at = 0; layer.gain && !layer.signs && at < rows.count(); at += layer.depth()) {
    context.kernels.binary(Binary::kMul, rows.data<float>() + at, 1, layer.gain.data<float>(), 1,
                           layer.depth(), rows.data<float>() + at);
  }
}

// Multiplies or divides each equal part of x by its own factor.
Tensor by_factors(const Context& context, Binary function, const Tensor& x, const Tensor& factors) {
  if (!x) {
    return x;
  }
  Tensor result = cast(context.pool, x, DType::kFloat32).clone();
  const int64_t size = x.count() / factors.count();
  for (int64_t part = 0; part < factors.count(); ++part) {
    float* own = result.data<float>() + part * size;
    context.kernels.binary(function, own, 1, factors.data<float>() + part, 0, size, own);
  }
  return cast(context.pool, result, x.dtype());
}

void check_gains(const Tensor& gains, int64_t count, const char* name) {
  check_floats(gains, {count}, name);
  const std::span each(gains.data<float>(), count);
  if (const auto bad = std::ranges::find_if_not(each, [](float x) { return std::isnormal(x); });
      bad != each.end()) {
    throw ValueError(name, '[', bad - each.begin(), "] is ", *bad,
                     "; it must be finite, and not 0");
  }
}

}  // namespace

OperandRule StoredLayer::input_rule() const {
  OperandRule input = OperandRule::of_forward(rule, Side::kLhs, act_range);
  input.tile_size = input.tile_size == 0 ? depth() : std::min(input.tile_size, depth());
  input.keeps_mask = false;
  return input;
}

Rotation StoredLayer::rotation() const {
  const auto listed = [](const Tensor& x) {
    return std::vector(x.data<float>(), x.data<float>() + x.count());
  };
  return signs ? Rotation{listed(gain), listed(signs)} : Rotation();
}

std::optional<RowScaling> kernel_scaling(const OperandRule& rule) {
  const std::string_view method = rule.method.name();
  if (rule.format == nullptr || !rule.format->is_integer() || rule.format->bits != 8 ||
      rule.is_static || !rule.channelwise || rule.method.factor() != 1 ||
      (method != "absmax" && method != "minmax")) {
    return std::nullopt;
  }
  return method == "absmax" ? RowScaling::kSymmetric : RowScaling::kAffine;
}

Tensor float_weight(const Context& context, const StoredLayer& layer) {
  const StandardFloatMode mode;
  Tensor rows = dequantize(context, *layer.weight);
  rows = layer.weight->format().is_plain() ? rows.clone() : rows;
  undo_preparation(context, layer, rows);
  return rows.reshaped(layer.shape);
}

Tensor float_offsets(const Context& context, const StoredLayer& layer) {
  const StandardFloatMode mode;
  Tensor offsets =
      layer.offsets ? layer.offsets.clone() : Tensor::zeros(DType::kFloat32, {layer.outputs()});
  if (layer.shift) {
    const Tensor weight = float_weight(context, layer);
    const int64_t depth = layer.depth();
    add_product(context, -1, matrix_view(layer.shift.data<float>(), 1, depth, depth),
                transposed_view(matrix_view(weight.data<float>(), layer.outputs(), depth, depth)),
                {offsets.data<float>(), layer.outputs()});
  }
  return offsets;
}

Tensor input_gradient(const Context& context, const StoredLayer& layer, const Tensor& gradient,
                      const Tensor& memory) {
  const StandardFloatMode mode;
  const int64_t rows = gradient.rank() > 0 ? gradient.shape()[0] : 0;
  const int64_t depth = layer.depth();
  check_floats(gradient, {rows, layer.outputs()}, "the gradient");
  Tensor result = floats_in(memory, {rows, depth});
  std::fill_n(result.data<float>(), result.count(), 0.0F);
  for (int64_t first = 0; rows > 0 && first < layer.outputs(); first += kTrellisOutputs) {
    const int64_t count = std::min(kTrellisOutputs, layer.outputs() - first);
    const Tensor strip = dequantize(context, layer.weight->rows(first, count));
    add_product(
        context, 1, matrix_view(gradient.data<float>() + first, rows, count, layer.outputs()),
        matrix_view(strip.data<float>(), count, depth, depth), {result.data<float>(), depth});
  }
  undo_preparation(context, layer, result);
  return result;
}

StoredLayer rescaled(const Context& context, StoredLayer layer, const Tensor& inputs,
                     const Tensor& outputs) {
  const StandardFloatMode mode;
  check_gains(inputs, layer.depth(), "input_gain");
  layer.shift = by_factors(context, Binary::kDiv, layer.shift, inputs);
  layer.gain = layer.gain ? by_factors(context, Binary::kMul, layer.gain, inputs) : inputs.clone();
  if (!outputs) {
    return layer;
  }
  check_gains(outputs, layer.outputs(), "output_gain");
  const QTensor& old = *layer.weight;
  if (old.format().is_plain() || old.format().scale_table != nullptr) {
    throw ValueError(std::string(old.format().name), " has no scales that take any gain");
  }
  layer.offsets = by_factors(context, Binary::kMul, layer.offsets, outputs);
  layer.weight = std::make_shared<QTensor>(
      Quantization::as_stored(old.format(), old.grouping(),
                              by_factors(context, Binary::kMul, old.scale(), outputs),
                              old.zero_point()),
      old.storage());
  return layer;
}

}  // namespace samebits
