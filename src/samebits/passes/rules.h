// What the files of rewrite rules share. rules.inc lists the rules.
#pragma once
#include "samebits/nodes/kinds.h"
#include "samebits/passes/pattern.h"

namespace samebits {

// The name under which the near misses of integer layers are reported.
inline constexpr const char* kIntegerLayer = "integer layer";

// Exporters write [batch, heads, tokens, size], and the fused nodes want tokens before heads.
inline Ints tokens_and_heads_swapped() { return {0, 2, 1, 3}; }
inline ValueId swap_tokens_and_heads(Rewriter& graph, ValueId x) {
  return graph.emit("Transpose", {x}, {{"perm", tokens_and_heads_swapped()}});
}

// Where only some tokens are gathered, the steps before compute only those: the ones that the value
// `rows` lists, or with kNoValue the first. A query that is merged with its key stays whole.
void compute_wanted_tokens(Graph& graph, ValueId rows);

// Joins the Linear nodes that read the same input. It is no rule, because it looks forwards.
void merge_sibling_linears(Graph& graph);
// This must come before merge_sibling_linears.
void fuse_experts(Graph& graph, std::vector<NearMiss>& near_misses);

}  // namespace samebits
