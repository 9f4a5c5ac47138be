// Whether a language model can run the tokens of many sequences as one flat row, in any pieces,
// and give each token the bytes that it has alone. Exports come in many forms, so this is checked.
#pragma once
#include "samebits/passes/decoding.h"
#include "samebits/runtime/plan.h"

namespace samebits {

// Whether more than the shape is needed of an input whose name starts with `prefix`.
bool reads_elements(const Graph& graph, std::string_view prefix);

// The windows of the Attention nodes' masks, in sequences of up to `longest` tokens. It is empty
// unless each mask adds 0 for a query's own token and some before it, and hides the others. One
// that hides no earlier token has the largest int64.
Windows find_windows(const Context& context, const Graph& graph, int64_t longest);

// For a paged graph: whether it needs only input_ids and position_ids, and no node but
// PagedAttention lets a token's values depend on other tokens, on their number or on its row.
bool treats_tokens_apart(const Context& context, const Graph& graph);

}  // namespace samebits
