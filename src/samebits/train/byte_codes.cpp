#include "samebits/train/byte_codes.h"

#include <map>

#include "samebits/ops/trellis.h"

namespace samebits {

namespace {

// A table's format with a code and a value for every byte, and with scales of float32.
struct WideFormat {
  std::array<float, UINT8_MAX + 1> values{};
  CodeTable table;
  Format format;
};

const Format& byte_format(const Format& format) {
  static const std::map<const Format*, WideFormat> wide_formats = [] {
    std::map<const Format*, WideFormat> all;
    for (const Format& own : all_formats()) {
      if (own.table != nullptr) {
        WideFormat& wide = all[&own];
        std::ranges::copy(own.table->values, wide.values.begin());
        wide.table = *own.table;
        wide.table.values = wide.values;
        wide.format = {own.name, 8, own.unpacked, 0, UINT8_MAX, &wide.table};
        wide.format.levels = own.levels;
      }
    }
    return all;
  }();
  static const Format& int8 = format_of(DType::kInt8);
  const auto found = wide_formats.find(&format);
  return has_integer_bytes(&format)    ? int8
         : found != wide_formats.end() ? found->second.format
                                       : format;
}

// Adds to each byte, with wrapping.
Tensor moved_bytes(const Tensor& bytes, int64_t by, DType dtype) {
  Tensor result(dtype, bytes.shape());
  std::transform(bytes.data<uint8_t>(), bytes.data<uint8_t>() + bytes.count(),
                 result.data<uint8_t>(), [by](uint8_t code) { return code + by; });
  return result;
}

}  // namespace

QTensor byte_codes(const Format& format, const Tensor& codes, const Tensor& scale,
                   const Tensor& zero_point, int64_t tile_size) {
  if (size_of(codes.dtype()) != 1 || codes.rank() != 2 || scale.dtype() != DType::kFloat32 ||
      zero_point.dtype() != DType::kInt8) {
    throw ValueError("the saved operand is ", codes.dtype(), codes.shape(),
                     "; it must be an int8 matrix, with float32 scales and int8 zero points");
  }
  const bool is_tiled = tile_size > 0 && tile_size < codes.shape()[1];
  const Grouping grouping(codes.shape(), {0, is_tiled ? std::optional(tile_size) : std::nullopt});
  return {Quantization::as_stored(byte_format(format), grouping, scale, zero_point), codes};
}

QTensor to_byte_codes(const Context& context, const QTensor& stored) {
  const Format& format = stored.format();
  if (format.is_plain()) {
    return stored;
  }
  const int64_t middle = middle_code(format);
  Tensor zero_point(DType::kInt8, stored.scale().shape());
  for (int64_t group = 0; group < zero_point.count(); ++group) {
    zero_point.data<int8_t>()[group] = static_cast<int8_t>(stored.zero_point_of(group) - middle);
  }
  const Tensor codes = format.is_trellis() ? trellis_levels(context, stored)
                       : middle == 0       ? stored.codes()
                                           : moved_bytes(stored.codes(), -middle, DType::kInt8);
  return byte_codes(format, codes, stored.float_scales(), zero_point,
                    stored.granularity().tile_size.value_or(0));
}

QTensor from_byte_codes(const QTensor& bytes, const Format& format, float tensor_scale) {
  const CodeTable* table = format.scale_table;
  const Tensor& exact = bytes.scale();
  Tensor scale(table != nullptr ? DType::kUInt8 : DType::kFloat32, exact.shape());
  // A tile of zeros has the scale 0, which other runtimes may divide by. Any scale gives zeros.
  float usable = 1;
  for (int64_t group = 0; group < scale.count(); ++group) {
    usable = exact.data<float>()[group] != 0 ? exact.data<float>()[group] : usable;
    if (table != nullptr) {
      scale.data<uint8_t>()[group] = table->nearest(usable / tensor_scale);
    } else {
      scale.data<float>()[group] = usable;
    }
  }
  const int64_t tile_size = table != nullptr
                                ? format.group_size
                                : bytes.granularity().tile_size.value_or(bytes.shape()[1]);
  const int64_t middle = middle_code(format);
  const bool has_zero_points = middle != 0 || bytes.has_nonzero_zero_point();
  return QTensor::of_codes(
      Quantization::as_stored(
          format, {bytes.shape(), {0, tile_size}}, scale,
          has_zero_points ? moved_bytes(bytes.zero_point(), middle, format.unpacked) : Tensor(),
          tensor_scale),
      moved_bytes(bytes.codes(), middle, format.unpacked));
}

QTensor as_levels(const QTensor& bytes) {
  const Levels* levels = bytes.format().levels;
  if (levels == nullptr) {
    return bytes;
  }
  const Tensor& codes = bytes.storage();
  Tensor integers(DType::kInt8, bytes.shape());
  std::transform(codes.data<uint8_t>(), codes.data<uint8_t>() + codes.count(),
                 integers.data<int8_t>(), [&](uint8_t code) { return levels->of_code[code]; });
  Tensor scale = bytes.scale().clone();
  std::for_each_n(scale.data<float>(), scale.count(), [&](float& own) { own *= levels->step; });
  return byte_codes(format_of(DType::kInt8), integers, scale, bytes.zero_point(),
                    bytes.granularity().tile_size.value_or(0));
}

}  // namespace samebits
