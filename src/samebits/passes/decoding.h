// Rewrites an optimised language model for runtime/decoder.h, which has checked its ports.
#pragma once
#include "samebits/graph/graph.h"
#include "samebits/ops/context.h"

namespace samebits {

// int64 [rows]: the tokens whose logits are wanted.
inline constexpr const char* kLogitRows = "samebits.logit_rows";

struct PagedGraph {
  Graph graph;
  int64_t page_bytes = 0;
};

// For each mask, how many of the last tokens it lets a token see.
using Windows = std::map<ValueId, int64_t>;

// Turns each attention to a past input into PagedAttention, if its mask is among `windows`. Only
// the logits are kept, and the inputs that they still need.
PagedGraph page_caches(const Context& context, const Graph& graph, const Windows& windows);

// Makes the model compute all that follows its last attention only for the tokens that the input
// kLogitRows lists.
void select_logits(Graph& graph);

}  // namespace samebits
