// Rewrites an optimised language model to generate token by token. Each function adds an input to
// the model, which runtime/decoder.h feeds.
#pragma once
#include "samebits/graph/graph.h"
#include "samebits/ops/context.h"

namespace samebits {

// int64 [2]: how many tokens the caches hold, and how many they have room for.
inline constexpr const char* kCacheCursor = "samebits.cache_cursor";
// int64 [rows]: the tokens whose logits are wanted.
inline constexpr const char* kLogitRows = "samebits.logit_rows";

// Makes attention append to the inputs whose names start with `prefix`, and drops every output but
// the logits. If anything else reads those inputs' values, it changes nothing and returns false.
bool cache_in_place(const Context& context, Graph& graph, std::string_view prefix);

// Makes the model compute logits only for the tokens that the input kLogitRows lists.
void select_logits(Graph& graph);

}  // namespace samebits
