// The Attention node on a batch that has no padded rows.
#pragma once
#include "samebits/nodes/operator.h"

namespace samebits {

// See packed_attention in ops/attention/attention.h.
bool run_packed_attention(const Call& call, std::span<const int64_t> lengths,
                          int64_t padded_length);

}  // namespace samebits
