// An int8 cache, as a file records it: attention in integers takes 8 bits of each key and value.
// For attention in floats, each new one is rounded before it joins the past.
// The ports stay float32, so any runtime runs the file. Decoder keeps the codes alone.
#pragma once
#include "samebits/graph/graph.h"

namespace samebits {

// Whether the model has past_key_values inputs, and appends to each with a Concat.
bool can_round_cache(const Graph& graph);

// Gives each head of each token int8 codes and one scale.
void round_cache(Graph& graph);

}  // namespace samebits
