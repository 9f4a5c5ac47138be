// Training's form of a quantized matrix, in which every code takes one byte and every scale is a
// float32. Integers are moved into int8's range, a trellis is held as its levels, and a table of 16
// values keeps its codes.
#pragma once
#include "samebits/formats/qtensor.h"
#include "samebits/ops/context.h"

namespace samebits {

// What an integer format's codes and zero points are moved down by.
inline int64_t middle_code(const Format& format) {
  return format.is_integer() ? (format.lowest + format.highest + 1) / 2 : 0;
}

// Whether the bytes of this format, which may be null, are integers.
inline bool has_integer_bytes(const Format* format) {
  return format != nullptr && (format->is_integer() || format->is_trellis());
}

// Such a matrix from its parts. `codes` is int8 [rows, depth]. Throws ValueError if the parts do
// not fit each other.
QTensor byte_codes(const Format& format, const Tensor& codes, const Tensor& scale,
                   const Tensor& zero_point, int64_t tile_size = 0);

// From a matrix as it is stored, with scales for each row. A plain one is returned as it is.
QTensor to_byte_codes(const Context& context, const QTensor& stored);
// The reverse, for any format but a trellis. The result has tiles, though maybe one a row.
QTensor from_byte_codes(const QTensor& bytes, const Format& format, float tensor_scale = 1);

// The same values as integers, if the bytes are codes of a table whose format has levels.
QTensor as_levels(const QTensor& bytes);

}  // namespace samebits
