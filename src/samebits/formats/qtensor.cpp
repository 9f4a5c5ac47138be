#include "samebits/formats/qtensor.h"

#include <cmath>

#include "samebits/base/float_mode.h"
#include "samebits/base/half.h"
#include "samebits/formats/block_parts.h"

namespace samebits {

namespace {

std::string element_name(const std::string& name, const Tensor& tensor, int64_t index) {
  if (tensor.rank() == 2) {
    return concat(name, Shape{index / tensor.shape()[1], index % tensor.shape()[1]});
  }
  return tensor.rank() == 0 ? name : concat(name, Shape{index});
}

// Axes of size 1 are forgiven, so that a reduction with keepdims can be passed as it is.
Shape without_ones(const Shape& shape) {
  Shape result;
  for (const int64_t size : shape) {
    if (size != 1) {
      result.push_back(size);
    }
  }
  return result;
}

Tensor shaped_for(const Grouping& grouping, const std::string& name, const Tensor& parameter) {
  const Shape wanted = grouping.parameter_shape();
  if (without_ones(parameter.shape()) == without_ones(wanted)) {
    return parameter.reshaped(wanted);
  }
  const auto& [axis, tile_size] = grouping.granularity();
  throw ValueError(name, " has shape ", parameter.shape(), ", but a tensor of shape ",
                   grouping.shape(), axis ? concat(" with axis ", *axis) : " with no axis",
                   tile_size ? concat(" and tile_size ", *tile_size) : "", " needs ",
                   wanted.rank() == 0 ? "a single one" : concat("shape ", wanted));
}

Tensor checked_scale(const Grouping& grouping, const std::string& name, const Tensor& given) {
  if (given.dtype() != DType::kFloat32) {
    throw TypeError(name, " is ", given.dtype(), "; it must be float32");
  }
  Tensor scale = shaped_for(grouping, name, given).clone();
  for (int64_t i = 0; i < scale.count(); ++i) {
    const float value = scale.data<float>()[i];
    if (!(value > 0) || !std::isfinite(value) || !std::isfinite(1 / value)) {
      throw ValueError(element_name(name, scale, i), " is ", value,
                       " in float32; it must be positive and finite, and so must its inverse");
    }
  }
  return scale;
}

Tensor checked_zero_point(const Format& format, const Grouping& grouping, const std::string& name,
                          const Tensor& given) {
  const bool shared = given.rank() == 0;
  const Tensor source = shared ? given : shaped_for(grouping, name, given);
  const bool is_float = given.dtype() == DType::kFloat32;
  if (!is_float && !is_integer(given.dtype())) {
    throw TypeError(name, " is ", given.dtype(), "; it must hold integers or float32");
  }
  Tensor result(is_float ? DType::kFloat32 : DType::kInt32, grouping.parameter_shape());
  for (int64_t i = 0; i < result.count(); ++i) {
    const int64_t at = shared ? 0 : i;
    if (is_float) {
      const float value = source.data<float>()[at];
      if (!std::isfinite(value)) {
        throw ValueError(element_name(name, source, at), " is ", value, "; it must be finite");
      }
      result.data<float>()[i] = value;
      continue;
    }
    const int64_t value = source.integer_at(at);
    if (value < format.lowest || value > format.highest) {
      throw ValueError(element_name(name, source, at), " is ", value, ", outside ", format.name,
                       "'s range of ", format.lowest, " to ", format.highest);
    }
    result.data<int32_t>()[i] = static_cast<int32_t>(value);
  }
  return result;
}

Tensor checked_scale_codes(const Grouping& grouping, const Tensor& given, float tensor_scale) {
  if (given.dtype() != DType::kUInt8) {
    throw TypeError("scale is ", given.dtype(), "; it must be uint8");
  }
  if (!std::isnormal(tensor_scale) || tensor_scale < 0) {
    throw ValueError("tensor_scale is ", tensor_scale, "; it must be positive and finite");
  }
  return shaped_for(grouping, "scale", given).clone();
}

// Shares the tensor's bytes from `offset` on.
Tensor view_of(const Tensor& tensor, DType dtype, const Shape& shape, int64_t offset = 0) {
  return {dtype, shape, tensor.data() + offset, tensor.owner()};
}

}  // namespace

void check_grouping(const Format& format, const Grouping& grouping) {
  const auto [axis, tile_size] = grouping.granularity();
  const int rank = grouping.shape().rank();
  const auto require = [&](bool holds, const auto&... needed) {
    if (!holds) {
      const Granularity& own = grouping.granularity();
      throw ValueError(std::string(format.name), " cannot have the shape ", grouping.shape(),
                       own.axis ? concat(" with axis ", *own.axis) : " with no axis",
                       own.tile_size ? concat(" and tile_size ", *own.tile_size) : "",
                       "; it takes ", needed...);
    }
  };
  if (format.is_trellis()) {
    require(rank == 2 && axis == 0 && tile_size.value_or(INT64_MAX) >= grouping.shape()[1],
            "a matrix with one scale for each row (axis=0)");
  } else if (format.blocks != nullptr) {
    require(rank == 2 && axis == 0 && tile_size == format.group_size &&
                grouping.shape()[1] % format.blocks->size() == 0,
            "a matrix whose rows are a multiple of ", format.blocks->size(), " long");
  } else if (format.scale_table != nullptr) {
    require(tile_size == format.group_size && (rank == 1 || (rank == 2 && axis == 0)),
            "a vector, or a matrix with axis=0, with tile_size ", format.group_size);
  }
}

void check_reserved_codes(const QTensor& q) {
  const Format& format = q.format();
  if (format.blocks != nullptr) {
    return check_block_scales(q);
  }
  const auto* codes = q.storage().data<uint8_t>();
  // Every code of four bits has a value.
  for (int64_t at = 0; format.table != nullptr && !format.is_packed() && at < q.shape().count();
       ++at) {
    if (std::isnan(format.table->values[codes[at]])) {
      throw ValueError("the code at flat index ", at, " is ", +codes[at], ", which ", format.name,
                       " reserves for infinity or NaN");
    }
  }
  for (int64_t group = 0; group < q.grouping().groups(); ++group) {
    const float scale = q.scale_of(group);
    if (!std::isfinite(scale) || (format.scale_table != nullptr && std::signbit(scale))) {
      throw ValueError(element_name("scale", q.scale(), group), " is ", scale, ", which ",
                       format.name, " does not allow; it must be finite, and not negative");
    }
  }
}

Quantization::Quantization(const Format& format, const Grouping& grouping, const Tensor& scale,
                           const Tensor& zero_point, const std::string& prefix, float tensor_scale)
    : Quantization(format, grouping) {
  const StandardFloatMode mode;
  if (format.blocks != nullptr) {
    throw ValueError(std::string(format.name),
                     " is one of GGUF's types, which only quantize_model writes");
  }
  check_grouping(format, grouping);
  scale_ = format.scale_table != nullptr ? checked_scale_codes(grouping, scale, tensor_scale)
                                         : checked_scale(grouping, prefix + "scale", scale);
  zero_point_ = checked_zero_point(format, grouping, prefix + "zero_point", zero_point);
  tensor_scale_ = tensor_scale;
  if (!format.is_integer() && (has_nonzero_zero_point() || has_float_zero_point())) {
    throw ValueError(prefix, "zero_point must be the integer 0, since ", format.name, " has none");
  }
}

Quantization Quantization::as_stored(const Format& format, const Grouping& grouping,
                                     const Tensor& scale, const Tensor& zero_point,
                                     float tensor_scale) {
  Quantization stored(format, grouping);
  stored.scale_ = format.is_plain() || format.blocks != nullptr
                      ? Tensor()
                      : shaped_for(grouping, "scale", scale);
  stored.zero_point_ = zero_point ? shaped_for(grouping, "zero_point", zero_point) : Tensor();
  stored.tensor_scale_ = tensor_scale;
  return stored;
}

float Quantization::scale_of(int64_t group) const {
  if (scale_.dtype() == DType::kFloat32) {
    return scale_.data<float>()[group];
  }
  if (const CodeTable* table = format_->scale_table) {
    return table->values[scale_.data<uint8_t>()[group]] * tensor_scale_;
  }
  const uint16_t bits = scale_.data<uint16_t>()[group];
  return scale_.dtype() == DType::kFloat16 ? float_from_half(bits) : float_from_bfloat(bits);
}

Tensor Quantization::float_scales() const {
  if (scale_.dtype() == DType::kFloat32) {
    return scale_;
  }
  const StandardFloatMode mode;
  Tensor scales(DType::kFloat32, scale_.shape());
  for (int64_t group = 0; group < scales.count(); ++group) {
    scales.data<float>()[group] = scale_of(group);
  }
  return scales;
}

bool Quantization::has_nonzero_zero_point() const {
  return zero_point_ && std::any_of(zero_point_.data(), zero_point_.data() + zero_point_.bytes(),
                                    [](std::byte part) { return part != std::byte{0}; });
}

QTensor::QTensor(const Quantization& quantization, const Tensor& storage)
    : Quantization(quantization) {
  const int64_t needed = format().bytes_for(shape().count());
  if (storage.bytes() != needed) {
    throw ValueError("the codes of a ", format().name, " tensor of shape ", shape(), " take ",
                     needed, " bytes; got ", storage.dtype(), " of shape ", storage.shape());
  }
  storage_ = view_of(storage, DType::kUInt8, {needed});
  if (reinterpret_cast<uintptr_t>(storage_.data()) % size_of(format().unpacked) != 0) {
    storage_ = storage_.clone();
  }
}

QTensor QTensor::of_codes(const Quantization& quantization, const Tensor& codes) {
  const Format& format = quantization.format();
  if (!format.is_packed()) {
    return {quantization, codes};
  }
  Tensor storage(DType::kUInt8, {format.bytes_for(codes.count())});
  pack_codes(codes.data<uint8_t>(), codes.count(), format.bits, storage.data<uint8_t>());
  return {quantization, storage};
}

QTensor QTensor::of_floats(const Tensor& values) {
  return {as_stored(format_of(values.dtype()), {values.shape(), {}}, {}), values};
}

int64_t QTensor::stored_bytes() const {
  return storage_.bytes() + (scale() ? scale().bytes() : 0) +
         (zero_point() ? zero_point().bytes() : 0);
}

Tensor QTensor::codes() const {
  if (format().blocks != nullptr) {
    return BlockParts(*this).codes;
  }
  if (!format().is_packed()) {
    return view_of(storage_, format().unpacked, shape());
  }
  Tensor codes(format().unpacked, shape());
  unpack_codes(storage_.data<uint8_t>(), codes.count(), format().bits, format().is_signed(),
               codes.data<uint8_t>());
  return codes;
}

QTensor QTensor::rows(int64_t first, int64_t count) const {
  Shape part = shape();
  part[0] = count;
  const Grouping groups(part, granularity());
  const auto parameters = [&](const Tensor& all) {
    return all && granularity().axis == 0 && count > 0
               ? view_of(all, all.dtype(), groups.parameter_shape(),
                         first * (all.bytes() / shape()[0]))
               : all;
  };
  return {
      as_stored(format(), groups, parameters(scale()), parameters(zero_point()), tensor_scale()),
      view_of(storage_, DType::kUInt8, {format().bytes_for(part.count())},
              format().bytes_for(first * part.count(1, part.rank())))};
}

}  // namespace samebits
