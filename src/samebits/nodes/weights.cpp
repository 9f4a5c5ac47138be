#include "samebits/nodes/weights.h"

#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"

namespace samebits {

ValueInfo weight_of(const ValueInfo& value) {
  return value.weight
             ? value
             : ValueInfo::of_weight(std::make_shared<QTensor>(QTensor::of_floats(value.constant)));
}

Tensor elements_of(const Context& context, const ValueInfo& value) {
  if (value.constant) {
    return value.constant;
  }
  const Tensor stored = dequantize(context, *value.weight);
  return value.is_transposed ? transpose(context.pool, stored, {1, 0}) : stored;
}

bool has_scales_by(const ValueInfo& weight, int axis) {
  const int stored_axis = weight.is_transposed ? 1 - axis : axis;
  return weight.weight->granularity().axis.value_or(stored_axis) == stored_axis;
}

std::shared_ptr<const QTensor> without_data(const QTensor& weight) {
  const auto hollow = [](const Tensor& part) {
    return part ? Tensor(part.dtype(), part.shape(), nullptr) : part;
  };
  return std::make_shared<QTensor>(
      Quantization::as_stored(weight.format(), weight.grouping(), hollow(weight.scale()),
                              hollow(weight.zero_point()), weight.tensor_scale()),
      hollow(weight.storage()));
}

std::shared_ptr<const PackedWeight> WeightCache::matrix(ValueId id,
                                                        const std::optional<InputTiles>& input) {
  const QTensor* shared = graph_.values[id].weight.get();
  const int output_axis = graph_.values[id].is_transposed ? 0 : 1;
  for (auto [entry, end] = packed_.equal_range(shared); entry != end; ++entry) {
    if (entry->second.output_axis == output_axis && entry->second.input == input) {
      return entry->second.weight;
    }
  }
  auto packed = pack(id, output_axis, input);
  if (shared != nullptr) {
    packed_.emplace(shared, Packed{output_axis, input, packed});
  }
  return packed;
}

std::shared_ptr<const PackedWeight> WeightCache::pack(
    ValueId id, int output_axis, const std::optional<InputTiles>& input) const {
  try {
    return std::make_shared<const PackedWeight>(context_, *weight_of(graph_.values[id]).weight,
                                                output_axis, input);
  } catch (const ValueError& error) {
    throw ValueError("in the weight '", graph_.values[id].name, "', ", error.what());
  }
}

std::shared_ptr<const PackedWeight> WeightCache::tied_table(ValueId id) {
  for (auto [entry, end] = packed_.equal_range(graph_.values[id].weight.get()); entry != end;
       ++entry) {
    if (entry->second.output_axis == 0) {
      return entry->second.weight;
    }
  }
  return nullptr;
}

}  // namespace samebits
