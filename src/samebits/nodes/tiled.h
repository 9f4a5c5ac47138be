// The Unpack node, which gives a byte to each of the codes that a file packs in fewer bits:
//
//   Unpack(uint8 bytes, int64 shape [rank], int64 bits [1]) -> int8 or uint8 codes of that shape
#pragma once
#include "samebits/nodes/builder.h"

namespace samebits {

ValueId emit_unpack(GraphBuilder& graph, ValueId bytes, const Format& format, const Shape& shape);
const Format& unpacked_format(const GraphBuilder& graph, const Node& unpack);

}  // namespace samebits
