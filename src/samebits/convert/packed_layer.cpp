#include "samebits/convert/packed_layer.h"

#include <map>

#include "samebits/base/float_mode.h"
#include "samebits/base/fork.h"
#include "samebits/base/recycling.h"
#include "samebits/ops/matmul/linear.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"
#include "samebits/train/convolution.h"

namespace samebits {

namespace {

// (x - shift) * gain
Tensor smoothed(const Context& context, const StoredLayer& layer, const Tensor& x) {
  if (!layer.shift && !layer.gain) {
    return x;
  }
  Tensor result(DType::kFloat32, x.shape());
  const int64_t depth = layer.depth();
  for_each_index(context.pool, x.count() / depth, depth, [&](int64_t row) {
    const float* from = x.data<float>() + row * depth;
    float* to = result.data<float>() + row * depth;
    for (const auto& [function, vector] :
         {std::pair(Binary::kSub, &layer.shift), std::pair(Binary::kMul, &layer.gain)}) {
      if (*vector) {
        context.kernels.binary(function, std::exchange(from, to), 1, vector->data<float>(), 1,
                               depth, to);
      }
    }
  });
  return result;
}

}  // namespace

PackedLayer::PackedLayer(const Context& context, StoredLayer layer)
    : layer_(std::move(layer)), input_(layer_.input_rule()), rotation_(layer_.rotation()) {
  const std::shared_ptr<const QTensor> weight = std::exchange(layer_.weight, nullptr);
  if (layer_.is_conv()) {
    layer_.weight = std::make_shared<QTensor>(to_byte_codes(context, *weight));
    return;
  }
  std::optional<InputTiles> tiles;
  if (has_integer_bytes(input_.format) && weight->format().multiplies_as_integers()) {
    tiles = {input_.tile_size, kernel_scaling(input_).value_or(RowScaling::kSymmetric)};
  }
  packed_ = std::make_shared<PackedWeight>(context, *weight, 0, tiles);
}

std::shared_ptr<const PackedLayer> PackedLayer::open(const Context& context, const Tensor& bytes) {
  static std::map<std::string, std::weak_ptr<const PackedLayer>> opened;
  const std::string identity = layer_identity(bytes);
  {
    const std::lock_guard lock(fork_safe_mutex());
    if (const auto found = opened.find(identity); found != opened.end()) {
      if (auto layer = found->second.lock()) {
        return layer;
      }
    }
  }
  auto layer = std::make_shared<const PackedLayer>(context, layer_from_bytes(bytes));
  const std::lock_guard lock(fork_safe_mutex());
  std::erase_if(opened, [](const auto& entry) { return entry.second.expired(); });
  opened[identity] = layer;
  return layer;
}

void PackedLayer::check_is_conv(bool is_wanted) const {
  if (layer_.is_conv() != is_wanted) {
    throw ValueError("the converted weight has the shape ", layer_.shape, ", which is ",
                     is_wanted ? "no" : "a", " convolution's");
  }
}

Tensor PackedLayer::linear(const Context& context, const Tensor& x, const Tensor& bias,
                           const Tensor& memory) const {
  const StandardFloatMode mode;
  const RecyclingScope recycling;
  check_is_conv(false);
  if (x.dtype() != DType::kFloat32 || x.rank() == 0 || x.shape().back() != layer_.depth()) {
    throw ValueError("the input is ", x.dtype(), x.shape(), "; its last axis must be ",
                     layer_.depth());
  }
  Tensor offsets = bias ? bias : layer_.offsets;
  if (bias) {
    check_floats(bias, {layer_.outputs()}, "the bias");
  }
  if (bias && layer_.offsets) {
    offsets = Tensor(DType::kFloat32, bias.shape());
    context.kernels.binary(Binary::kAdd, bias.data<float>(), 1, layer_.offsets.data<float>(), 1,
                           bias.count(), offsets.data<float>());
  }
  Shape shape = x.shape();
  shape[shape.rank() - 1] = layer_.outputs();
  Tensor output = floats_in(memory, shape);
  const Linear product(packed_, offsets.data<float>());
  const std::array targets{LinearTarget{&product, Unary::kIdentity, nullptr, output.data<float>()}};
  const int64_t rows = x.count() / layer_.depth();
  const bool kernel_rounds = packed_->input() && kernel_scaling(input_);
  if (kernel_rounds && !rotation_) {
    Linear::run(context.pool,
                {x.data<float>(), rows, layer_.shift.data<float>(), layer_.gain.data<float>()},
                targets);
    return output;
  }
  Tensor input = rotation_ ? rotated_inputs(context, rotation_, x) : smoothed(context, layer_, x);
  if (!kernel_rounds && input_.format != nullptr) {
    const QTensor codes = quantize_operand(context, input, input_).values;
    if (packed_->input()) {
      Linear::run(context.pool, codes, targets);
      return output;
    }
    input = dequantize(context, codes);
  }
  Linear::run(context.pool, LinearRows{input.data<float>(), rows}, targets);
  return output;
}

Tensor PackedLayer::look_up(const Context& context, const Tensor& ids, const Tensor& memory) const {
  const StandardFloatMode mode;
  check_is_conv(false);
  if (!is_integer(ids.dtype())) {
    throw TypeError("the indices are ", ids.dtype(), "; they must be integers");
  }
  const int64_t depth = layer_.depth();
  Shape shape = ids.shape();
  shape.push_back(depth);
  Tensor rows = floats_in(memory, shape);
  for_each_index(context.pool, ids.count(), depth, [&](int64_t index) {
    const int64_t id = ids.integer_at(index);
    if (id < 0 || id >= layer_.outputs()) {
      throw ValueError("an index is ", id, "; the table has the rows 0 to ", layer_.outputs() - 1);
    }
    float* row = rows.data<float>() + index * depth;
    packed_->read_row(id, row);
    if (layer_.gain && !rotation_) {
      context.kernels.binary(Binary::kMul, row, 1, layer_.gain.data<float>(), 1, depth, row);
    }
  });
  turn_back(context, rotation_, rows);
  return rows;
}

Tensor PackedLayer::convolve(const Context& context, const Tensor& images,
                             std::span<const int64_t> steps, const Tensor& memory) const {
  check_is_conv(true);
  const ConvGeometry geometry = ConvGeometry::of(images.shape(), layer_.shape, steps);
  return conv_forward(context, images, Operand{*layer_.weight}, geometry, layer_.rule,
                      layer_.act_range, {memory})
      .output;
}

}  // namespace samebits
