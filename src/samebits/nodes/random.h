// Random operators hash a seed and an element's position, so they keep no state: see
// docs/numerics.md. A graph has two of them, RandomNormalLike and RandomUniformLike, in float32.
#pragma once
#include "samebits/base/mix.h"
#include "samebits/graph/graph.h"

namespace samebits {

// Number `index` of the SplitMix64 sequence that starts at `seed`.
constexpr uint64_t split_seed(uint64_t seed, uint64_t index) {
  constexpr uint64_t kGoldenStep = 0x9E3779B97F4A7C15;
  return mix(seed + (index + 1) * kGoldenStep);
}

// Gives each random node a `seed` attribute that no other has. The attribute is saved with the
// node, so a quantized file draws what its source does, whatever else has changed.
void assign_seeds(Graph& graph);

}  // namespace samebits
