// Patterns: a rewrite rule declares the expression that it replaces.
//
//   RewriteRule fuse_silu() {
//     return ("x" * op("Sigmoid", {"x"})).rewrite([](Rewriter& graph, Match& m) {
//       return graph.emit("Silu", {m["x"]});
//     });
//   }
//
// A name captures a value, and a name that appears twice must capture the same value twice. The
// parts of a pattern are matched from left to right. Where there is a choice (between alternatives,
// or between the two orders of a commutative operator's inputs) the one that is written first is
// preferred, and the other is tried if anything fails later.
#pragma once
#include "samebits/passes/rewriter.h"

namespace samebits {

class Pattern;

// One way in which a pattern fits a value.
class Match {
 public:
  Match(Rewriter& graph, ValueId value) : graph_(&graph), value_(value) {}

  // Whether the pattern fits at all.
  explicit operator bool() const { return value_ != kNoValue; }
  bool has(std::string_view name) const { return find(name) != nullptr; }
  // The captured value, and the node that computes it.
  ValueId operator[](std::string_view name) const;
  const Node& node(std::string_view name) const { return *graph_->producer((*this)[name]); }
  // The value of the whole pattern, and the node that computes it.
  ValueId value() const { return value_; }
  const Node& root() const { return *graph_->producer(value_); }

  // Matches one more pattern, which shares the names of this match and may add to them. A rule
  // that reports near misses declares a loose pattern, and asks this about each stricter part.
  bool fits(ValueId value, const Pattern& pattern);

 private:
  friend class Pattern;
  const ValueId* find(std::string_view name) const;

  Rewriter* graph_;
  ValueId value_;
  std::vector<std::pair<std::string_view, ValueId>> captures_;
};

// Says which nodes a part of a pattern accepts: operators' names with '|' between them, or a test.
struct OpTest : std::function<bool(const Node&)> {
  using function::function;
  OpTest(const char* names);
};

class Pattern {
 public:
  // Any value, even an input that is left out.
  Pattern(const char* name = "") : name_(name) {}
  // A float32 constant whose only element is `number`.
  Pattern(float number);
  // What the parts of a pattern stand for. Rules use op(), either_order() and operator|.
  enum class Parts : uint8_t { kInputs, kInputsInEitherOrder, kAlternatives };
  Pattern(OpTest test, Parts kind, std::vector<Pattern> parts, const char* name = "");
  friend Pattern absent();
  // Alternatives. An optional node is written `op("Neg", {x}) | x`.
  friend Pattern operator|(const Pattern& first, const Pattern& second);

  // Captures the value under this name.
  Pattern as(const char* name) const { return {test_, Parts::kAlternatives, {*this}, name}; }

  // Conditions, tested once this part has matched. An input that is left out meets none.
  Pattern where(const std::function<bool(Rewriter&, ValueId)>& holds) const;
  Pattern where(const std::function<bool(Rewriter&, const Node&)>& holds) const;
  // This kind can read, or add to, the names that have been captured so far.
  using Condition = std::function<bool(Rewriter&, ValueId, Match&)>;
  Pattern where(const Condition& holds) const;
  // The value does not fit `other`, whose names are its own.
  Pattern unless(const Pattern& other) const;
  // Nothing else reads the value, so fusing its node does no work twice.
  Pattern once() const { return where(&Rewriter::is_used_once); }
  Pattern dtype(DType wanted) const;
  Pattern rank(int wanted) const;
  Pattern known_rank() const;

  // The preferred way in which the pattern fits `value`, and all ways in order of preference.
  Match match(Rewriter& graph, ValueId value) const;
  std::vector<Match> matches(Rewriter& graph, ValueId value) const;
  // A rule that shows `replace` each match in turn, until that returns a value and not kNoValue.
  RewriteRule rewrite(std::function<ValueId(Rewriter&, Match&)> replace) const;

 private:
  friend class Match;
  // Matches all that comes after a part of the pattern. Returning false asks for the next way.
  using Rest = std::function<bool()>;
  bool search(Match& m, ValueId value, const Rest& rest) const;
  bool search_inputs(Match& m, const Node* node, size_t index, bool swapped,
                     const Rest& rest) const;

  std::string_view name_;
  // Empty if the value need not come from a node.
  OpTest test_;
  Parts kind_ = Parts::kInputs;
  // Shared, so that building a pattern from others copies little. Null if there are none.
  std::shared_ptr<const std::vector<Pattern>> parts_;
  std::vector<Condition> conditions_;
  bool must_be_absent_ = false;
};

inline Pattern any(const char* name = "") { return name; }
// An optional input that is left out.
Pattern absent();
inline Pattern present(const char* name = "") { return any(name).unless(absent()); }

Pattern constant(const char* name = "");
// A float32 constant with one element.
Pattern scalar(const char* name = "");
// A float32 constant with one element for each index of the last axis of the captured value `x`.
Pattern vector_for(const char* x);

// The output of a node. Its inputs beyond the listed ones may be anything.
inline Pattern op(OpTest test, std::vector<Pattern> inputs = {}) {
  return {std::move(test), Pattern::Parts::kInputs, std::move(inputs)};
}
// The output of a node whose first two inputs fit `a` and `b`, or else `b` and `a`.
inline Pattern either_order(OpTest test, const Pattern& a, const Pattern& b) {
  return {std::move(test), Pattern::Parts::kInputsInEitherOrder, {a, b}};
}
inline Pattern operator+(const Pattern& a, const Pattern& b) { return either_order("Add", a, b); }
inline Pattern operator*(const Pattern& a, const Pattern& b) { return either_order("Mul", a, b); }
inline Pattern operator-(const Pattern& a, const Pattern& b) { return op("Sub", {a, b}); }
inline Pattern operator/(const Pattern& a, const Pattern& b) { return op("Div", {a, b}); }

}  // namespace samebits
