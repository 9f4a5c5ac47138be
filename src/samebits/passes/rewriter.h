// Applies rewrite rules to a graph until none fires.
//
// A rule is shown one node at a time, in order, and looks backwards from it. If it recognises the
// end of its pattern, it emits nodes that compute the same value and returns that value. It never
// removes anything: what is no longer used is dropped afterwards. So a rule stays right even when a
// value inside its pattern is used elsewhere; the counts of uses only keep work from being doubled.
#pragma once
#include <functional>
#include <unordered_map>

#include "samebits/nodes/builder.h"

namespace samebits {

// A pattern that almost matched. The graph still runs, unfused.
struct NearMiss {
  std::string pattern;
  std::string node;
  std::string reason;
};

class Rewriter;
// Returns the value that replaces the node's output, or kNoValue. pattern.h makes most rules.
using RewriteRule = std::function<ValueId(Rewriter& graph, const Node& node)>;

class Rewriter : public GraphBuilder {
 public:
  // Constants are folded and equal nodes merged on the way. Returns what still almost matches.
  static std::vector<NearMiss> apply(const Context& context, Graph& graph,
                                     std::span<const RewriteRule> rules);

  // The node that computes `value`, if its operator is `op` (any, if that is empty). The pointer
  // stays valid while the rule runs.
  const Node* producer(ValueId value, std::string_view op = "");
  bool is_used_once(ValueId value) const;
  // Whether each is a constant or a weight, or is left out.
  bool are_fixed(std::span<const ValueId> values) const;
  // Evaluates a node of constants at once, and returns its result as a constant.
  ValueId compute(std::string op, std::vector<ValueId> inputs, Attributes attributes = {});
  const Context& context() const { return context_; }
  const std::vector<Port>& inputs() const { return graph_.inputs; }
  bool same_shape(ValueId a, ValueId b) const;

  // The earliest value, and its axis, that has this size.
  std::optional<std::pair<ValueId, int64_t>> carrier_of(const Dim& dim);

  // Notes a near miss. Returns kNoValue, for the rule to return.
  ValueId report(std::string pattern, const Node& node, std::string reason);

 private:
  Rewriter(const Context& context, Graph& graph, std::span<const RewriteRule> rules);

  bool sweep();
  void visit(Node node);
  // Gives a weight its elements in float32 too, and returns whether it lacked them.
  bool widen(ValueId id);
  std::vector<Tensor> evaluated(const Node& node) const;
  bool fold_weight(const Node& node);
  bool fold(const Node& node);
  bool merge_with_twin(const Node& node);
  ValueId canonical(ValueId value);
  void replace(ValueId value, ValueId replacement);
  void note_carriers(ValueId value);
  void index_new_nodes();

  const Context& context_;
  std::span<const RewriteRule> rules_;
  // The node that the rules are being shown, which is not in the graph yet.
  const Node* shown_ = nullptr;
  bool changed_ = false;
  std::vector<int> uses_;
  // Copies of the nodes that are in the graph so far, at stable addresses.
  std::deque<Node> indexed_;
  std::unordered_map<ValueId, const Node*> producers_;
  std::unordered_map<ValueId, ValueId> replacements_;
  std::unordered_map<std::string, std::vector<ValueId>> twins_;
  std::map<Dim, std::pair<ValueId, int64_t>> carriers_;
  std::vector<NearMiss> near_misses_;
};

}  // namespace samebits
