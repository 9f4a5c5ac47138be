// The two stages of optimisation. Both decide from the graph alone, never from the CPU, the threads
// or a run's shapes, so every machine runs the same arithmetic.
#pragma once
#include "samebits/passes/rewriter.h"

namespace samebits {

// Folds constants and shape arithmetic, and recognises LayerNormalization and Gelu. The result can
// still be written as standard ONNX. Throws ModelError if the graph cannot be valid.
std::vector<NearMiss> simplify(const Context& context, Graph& graph);

// For a simplified graph. Attention that a function can describe becomes attention in integers.
void make_attention_integer(const Context& context, Graph& graph);

// Simplifies, then builds the fused nodes that Session runs.
std::vector<NearMiss> optimize(const Context& context, Graph& graph);

}  // namespace samebits
