// Float32 scales in about three bytes each, with no loss.
//
// Beside narrow codes in small tiles, the scales are a large part of a file. The scales of one row
// are of similar sizes, so the upper 16 bits of most lie within 128 of the row's median, and take
// one byte. docs/formats.md describes the form.
#pragma once
#include "samebits/nodes/builder.h"

namespace samebits {

// Emits the constants, and the standard nodes that make `scale`, a matrix, of them. Returns nothing
// unless every scale is a positive, normal float32 and the file becomes smaller.
std::optional<ValueId> emit_compact_scales(GraphBuilder& graph, const Tensor& scale,
                                           const std::string& name);

}  // namespace samebits
