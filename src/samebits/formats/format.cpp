#include "samebits/formats/format.h"

#include <array>
#include <vector>

#include "samebits/base/checked.h"
#include "samebits/formats/blocks.h"
#include "samebits/formats/float8.h"
#include "samebits/formats/integers.h"
#include "samebits/formats/microscaling.h"
#include "samebits/formats/nf4.h"
#include "samebits/formats/trellis.h"

namespace samebits {

namespace {

constexpr std::array kFormats{
    in_groups(signed_format("int2", 2)),
    in_groups(signed_format("int3", 3)),
    in_groups(signed_format("int4", 4)),
    in_groups(signed_format("int5", 5)),
    in_groups(signed_format("int6", 6)),
    in_groups(signed_format("int7", 7)),
    signed_format("int8", 8),
    signed_format("int16", 16),
    signed_format("int32", 32),
    in_groups(unsigned_format("uint2", 2)),
    in_groups(unsigned_format("uint3", 3)),
    in_groups(unsigned_format("uint4", 4)),
    in_groups(unsigned_format("uint5", 5)),
    in_groups(unsigned_format("uint6", 6)),
    in_groups(unsigned_format("uint7", 7)),
    unsigned_format("uint8", 8),
    unsigned_format("uint16", 16),
    float8_format("float8_e4m3fn", "e4m3", E4M3::kTable),
    float8_format("float8_e5m2", "e5m2", E5M2::kTable),
    nf4_format(),
    mxfp4_format(),
    mxfp8_format(),
    nvfp4_format(),
    Trellis2::format("trellis2"),
    Trellis3::format("trellis3"),
    Trellis4::format("trellis4"),
    Trellis5::format("trellis5"),
    block_format("q4_0", kQ4Zero),
    block_format("q4_1", kQ4One),
    block_format("q5_0", kQ5Zero),
    block_format("q5_1", kQ5One),
    block_format("q8_0", kQ8Zero),
    block_format("q4_k", kQ4K),
    block_format("q5_k", kQ5K),
    block_format("q6_k", kQ6K),
    block_format("iq4_nl", kIq4Nl),
    block_format("iq4_xs", kIq4Xs),
    Format{"bfloat16", 16, DType::kBFloat16},
    Format{"float16", 16, DType::kFloat16},
    Format{"float32", 32, DType::kFloat32},
};

}  // namespace

int64_t Format::bytes_for(int64_t count) const {
  return blocks != nullptr ? checked_mul(ceil_div(count, blocks->size()), blocks->bytes)
                           : ceil_div(checked_mul(count, bits), 8);
}

std::span<const Format> all_formats() { return kFormats; }

const Format& format_named(std::string_view name, std::string_view argument, FormatFilter filter) {
  std::vector<std::string_view> names;
  for (const Format& format : kFormats) {
    if (filter == nullptr || filter(format)) {
      if (format.name == name || (format.alias == name && !name.empty())) {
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

const Format& quantized_format(std::string_view name) {
  return format_named(name, "dtype", [](const Format& format) {
    return !format.is_plain() && format.blocks == nullptr;
  });
}

const Format& integer_format(int64_t bits, bool is_signed) {
  return integer_format(concat(is_signed ? "int" : "uint", bits));
}

const Format& format_of(DType dtype) { return format_named(name_of(dtype)); }

}  // namespace samebits
