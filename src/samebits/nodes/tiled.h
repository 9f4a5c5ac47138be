// Emits the nodes of quantized layers as a file holds them.
//
// The Unpack node gives a byte to each of the codes that a file packs in fewer bits:
//
//   Unpack(uint8 bytes, int64 shape [rank], int64 bits [1]) -> int8 or uint8 codes of that shape
#pragma once
#include "samebits/nodes/builder.h"

namespace samebits {

ValueId emit_unpack(GraphBuilder& graph, ValueId bytes, const Format& format, const Shape& shape);
const Format& unpacked_format(const GraphBuilder& graph, const Node& unpack);

// These quantize x to 8 bits and dequantize it again: with a range for each tile of a row, for a
// product with a weight in tiles, and with one for each sample, for a convolution.
ValueId emit_round_tiles(GraphBuilder& graph, ValueId x, int64_t tile_size, RowScaling scaling);
ValueId emit_quantized_samples(GraphBuilder& graph, ValueId x, RowScaling scaling);

}  // namespace samebits
