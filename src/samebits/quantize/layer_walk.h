// Walks the float model over samples, and quantizes each layer as its input becomes known.
#pragma once
#include "samebits/quantize/rewrite.h"
#include "samebits/runtime/feeds.h"

namespace samebits {

// Fills rewrite.results.
void quantize_each_layer(const Context& context, const Graph& graph, std::span<const Feeds> samples,
                         const Cures& cures, Rewrite& rewrite);

}  // namespace samebits
