// Whether a language model can run the tokens of many sequences as one flat row, in any pieces,
// and give each token the bytes that it has alone. Exports come in many forms, so this is checked.
#pragma once
#include "samebits/runtime/plan.h"

namespace samebits {

// Whether more than the shape is needed of an input whose name starts with `prefix`.
bool reads_elements(const Graph& graph, std::string_view prefix);

// Whether every Attention's mask adds 0 for a query's own and earlier tokens, and hides the others,
// in sequences of up to `longest` tokens.
bool has_causal_masks(const Context& context, const Graph& graph, int64_t longest);

// For a paged graph: whether it needs only input_ids and position_ids, and no node but
// PagedAttention lets a token's values depend on other tokens, on their number or on its row.
bool treats_tokens_apart(const Context& context, const Graph& graph);

}  // namespace samebits
