// A format says what a tensor's codes mean, and how a model's weights are stored in it.
//
// Everything that depends on a format reads these fields. Nothing parses a format's name, or
// guesses a format from a number of bytes. format.cpp has the one table that names them all.
#pragma once
#include <cmath>
#include <span>
#include <string_view>

#include "samebits/kernels/kernels.h"
#include "samebits/tensor/dtype.h"

namespace samebits {

// The codes of a float of 8 bits or fewer.
struct CodeTable {
  // What each code stands for, before it is scaled. A reserved code has NaN.
  std::span<const float> values;
  float largest;
  // The code of the nearest value. It saturates at ±largest, and takes NaN as 0.
  uint8_t (*nearest)(float x);
  // For a float of 8 bits.
  int mantissa_bits = 0;
};

// CodeTable::nearest for ascending values. Ties go to the lower code.
template <const auto& Values>
uint8_t nearest_in(float x) {
  const float number = std::isnan(x) ? 0 : x;
  uint8_t code = 0;
  for (size_t above = 1; above < Values.size(); ++above) {
    code += number > (Values[above - 1] + Values[above]) / 2 ? 1 : 0;
  }
  return code;
}

struct Blocks;

struct Format {
  std::string_view name;
  int bits;
  // The smallest plain type that holds one code.
  DType unpacked;
  // The range of the codes. An element's value is (code - zero point) * scale.
  int64_t lowest = 0;
  int64_t highest = 0;
  // With a table, an element's value is table->values[code] * scale instead.
  const CodeTable* table = nullptr;
  // What the quantizer does with a model's weights by default: how many neighbours in a row share
  // a scale (0 for the whole row), and the type to which it rounds the scales.
  int64_t group_size = 0;
  DType scale_dtype = DType::kFloat32;
  // The integers that a product multiplies by, if they are not the codes. For a trellis, an
  // element's value is its level * scale; see trellis.h.
  const Levels* levels = nullptr;
  // If there is one, each scale is a uint8 code of it, and serves exactly group_size elements.
  const CodeTable* scale_table = nullptr;
  // Whether one float32 multiplies all those scales.
  bool has_tensor_scale = false;
  // A second name.
  std::string_view alias = {};
  // If the storage is blocks that hold their own parameters; see blocks.h. Only a model's weights
  // have such a format.
  const Blocks* blocks = nullptr;

  // float32, float16 and bfloat16 are plain: their codes are their values, and have no scales.
  bool is_plain() const { return is_floating(unpacked); }
  bool is_integer() const {
    return !is_plain() && table == nullptr && levels == nullptr && blocks == nullptr;
  }
  bool is_trellis() const { return levels != nullptr && levels->is_trellis; }
  // Whether a product can take its weights as integers, and so quantizes its input.
  bool multiplies_as_integers() const {
    return is_integer() || levels != nullptr || blocks != nullptr;
  }
  bool is_signed() const { return lowest < 0; }
  bool is_packed() const { return bits < 8; }
  // The storage that `count` codes take.
  int64_t bytes_for(int64_t count) const;
};

// The formats that suit a use, such as all whose codes a product can take.
using FormatFilter = bool (*)(const Format& format);

// Throws ValueError unless the name is that of a format that passes the filter. The message calls
// the name `argument`, and lists the formats that would do.
const Format& format_named(std::string_view name, std::string_view argument = "dtype",
                           FormatFilter filter = nullptr);
const Format& integer_format(std::string_view name);
// Any format but the plain ones and those in blocks.
const Format& quantized_format(std::string_view name);
const Format& integer_format(int64_t bits, bool is_signed);
// The format whose codes are this type's elements. Throws ValueError if there is none.
const Format& format_of(DType dtype);
std::span<const Format> all_formats();

// Release 0.1's names.
using QType = Format;
inline const Format& qtype_named(std::string_view name) { return integer_format(name); }

// Between one code a byte and `bits` bits a code, with no gaps. The first code takes the lowest
// bits, and unused bits of the last byte are zero. Signed codes are sign-extended on the way back.
void pack_codes(const uint8_t* codes, int64_t count, int bits, uint8_t* packed);
void unpack_codes(const uint8_t* packed, int64_t count, int bits, bool is_signed, uint8_t* codes);

}  // namespace samebits
