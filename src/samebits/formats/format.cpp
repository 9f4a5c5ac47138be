#include "samebits/formats/format.h"

#include <array>
#include <vector>

#include "samebits/base/checked.h"
#include "samebits/formats/float8.h"
#include "samebits/formats/integers.h"

namespace samebits {

namespace {

constexpr std::array kFormats{
    signed_format("int2", 2),
    signed_format("int3", 3),
    in_groups(signed_format("int4", 4)),
    signed_format("int5", 5),
    in_groups(signed_format("int6", 6)),
    signed_format("int7", 7),
    signed_format("int8", 8),
    signed_format("int16", 16),
    signed_format("int32", 32),
    unsigned_format("uint2", 2),
    unsigned_format("uint3", 3),
    unsigned_format("uint4", 4),
    unsigned_format("uint5", 5),
    unsigned_format("uint6", 6),
    unsigned_format("uint7", 7),
    unsigned_format("uint8", 8),
    unsigned_format("uint16", 16),
    float8_format<3, 7, 448>("float8_e4m3fn"),
    float8_format<2, 15, 57344>("float8_e5m2"),
    Format{"bfloat16", 16, DType::kBFloat16},
    Format{"float16", 16, DType::kFloat16},
    Format{"float32", 32, DType::kFloat32},
};

}  // namespace

int64_t Format::bytes_for(int64_t count) const { return ceil_div(checked_mul(count, bits), 8); }

std::span<const Format> all_formats() { return kFormats; }

const Format& format_named(std::string_view name, std::string_view argument, FormatFilter filter) {
  std::vector<std::string_view> names;
  for (const Format& format : kFormats) {
    if (filter == nullptr || filter(format)) {
      if (format.name == name) {
        return format;
      }
      names.push_back(format.name);
    }
  }
  throw ValueError(std::string(argument), " is '", name, "'; it must be one of ", join(names));
}

const Format& integer_format(std::string_view name) {
  return format_named(name, "dtype", [](const Format& format) { return format.is_integer(); });
}

const Format& integer_format(int64_t bits, bool is_signed) {
  return integer_format(concat(is_signed ? "int" : "uint", bits));
}

const Format& format_of(DType dtype) { return format_named(name_of(dtype)); }

}  // namespace samebits
