// Measures what the model's outputs lose if one layer alone is quantized, for each layer in turn.
#pragma once
#include "samebits/quantize/layer_walk.h"

namespace samebits {

struct Probes {
  // Few and short: they are run once for each layer. The layers were not fitted to them.
  std::vector<Feeds> batches;
  // The names of the outputs that count.
  std::vector<std::string> outputs;
  // If so, the loss is the KL divergence in nats a token. Otherwise it is half the power of the
  // noise over that of the signal, which is about 1 - cosine.
  bool are_logits = false;
};

// A loss for each job. Jobs that share a result are quantized together, and the first has their
// loss. A job whose layer stays in float here, as a convolution does, has 0.
std::vector<double> measure_losses(const Context& context, const Graph& graph,
                                   std::span<const LayerJob> jobs, const Probes& probes,
                                   const OnProgress& progress);

}  // namespace samebits
