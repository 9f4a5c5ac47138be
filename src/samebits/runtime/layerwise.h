// Runs a model one node at a time over several batches, so that only one layer's weights are in
// memory at once. The results have the same bytes as a Session's.
#pragma once
#include <span>

#include "samebits/base/function_ref.h"
#include "samebits/ops/context.h"
#include "samebits/runtime/feeds.h"

namespace samebits {

// Calls visit(index of an output, its tensor for each batch) as soon as that output is known.
void run_layerwise(const Context& context, Graph graph, std::span<const Feeds> batches,
                   FunctionRef<void(size_t, std::span<const Tensor>)> visit);

}  // namespace samebits
