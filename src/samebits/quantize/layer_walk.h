// Runs the float model on samples, and quantizes each layer as its input becomes known.
#pragma once
#include "samebits/quantize/rewrite.h"
#include "samebits/runtime/feeds.h"

namespace samebits {

// Sets the result of each job that has a weight format. Without samples, no layer is cured.
void quantize_each_layer(const Context& context, const Graph& graph, std::span<const Feeds> samples,
                         const Cures& cures, Rewrite& rewrite);

}  // namespace samebits
