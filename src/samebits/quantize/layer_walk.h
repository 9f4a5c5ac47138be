// Runs the model on samples, and quantizes each layer as its input becomes known.
//
// For GPTQ the samples are run twice side by side: through the float model, and through the layers
// that are quantized so far. Each layer can then make up for what those have lost.
#pragma once
#include <functional>

#include "samebits/quantize/journal.h"
#include "samebits/quantize/rewrite.h"
#include "samebits/runtime/feeds.h"

namespace samebits {

// Is called with the steps that are done, and with their number.
using OnProgress = std::function<void(int64_t, int64_t)>;

struct WalkOptions {
  OnProgress progress = {};
  Journal journal = {};
  // Whether each layer is fitted to its float inputs, as if it were the only quantized one.
  bool isolates_layers = false;
};

// Sets the result of each job that has a weight format. Without samples, no layer is cured.
void quantize_each_layer(const Context& context, const Graph& graph, std::span<const Feeds> samples,
                         const Cures& cures, Rewrite& rewrite, const WalkOptions& options = {});

}  // namespace samebits
