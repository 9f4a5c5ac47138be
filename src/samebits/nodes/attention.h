// What passes and the runtime need of the attention nodes.
#pragma once
#include "samebits/nodes/operator.h"
#include "samebits/ops/attention/paged_attention.h"

namespace samebits {

CacheLayer cache_layer_of(const Node& paged_attention);
void set_cache_layer(Attributes& attributes, const CacheLayer& layer);

// See packed_attention in ops/attention/attention.h.
bool run_packed_attention(const Call& call, std::span<const TokenSpan> spans,
                          int64_t padded_length);

}  // namespace samebits
