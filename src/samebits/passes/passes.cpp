#include "samebits/passes/passes.h"

#include "samebits/passes/rules.h"

namespace samebits {

namespace {

constexpr std::array<RewriteRule, 8> kSimplifications{
    read_sizes_from_earliest, simplify_reshape, drop_no_op,           merge_transposes,
    unmerge_transposed_axes,  fuse_layer_norm,  absorb_gain_and_bias, fuse_gelu};

std::vector<NearMiss> rewrite(const Context& context, Graph& graph,
                              std::initializer_list<RewriteRule> fusions) {
  std::vector<RewriteRule> rules(kSimplifications.begin(), kSimplifications.end());
  rules.insert(rules.end(), fusions);
  try {
    return Rewriter::apply(context, graph, rules);
  } catch (const ValueError& error) {
    throw ModelError("the model is not valid: ", error.what());
  }
}

}  // namespace

std::vector<NearMiss> simplify(const Context& context, Graph& graph) {
  return rewrite(context, graph, {});
}

std::vector<NearMiss> optimize(const Context& context, Graph& graph) {
  simplify(context, graph);
  std::vector<NearMiss> near_misses =
      rewrite(context, graph, {fuse_attention, make_linear, extend_linear});
  merge_sibling_linears(graph);
  return near_misses;
}

}  // namespace samebits
