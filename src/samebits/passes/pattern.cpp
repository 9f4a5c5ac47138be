#include "samebits/passes/pattern.h"

#include <algorithm>

namespace samebits {

const ValueId* Match::find(std::string_view name) const {
  const auto found = std::find_if(captures_.begin(), captures_.end(),
                                  [&](const auto& capture) { return capture.first == name; });
  return found == captures_.end() ? nullptr : &found->second;
}

ValueId Match::operator[](std::string_view name) const {
  const ValueId* value = find(name);
  return value != nullptr ? *value
                          : throw std::logic_error(concat("nothing is captured as ", name));
}

bool Match::fits(ValueId value, const Pattern& pattern) {
  return pattern.search(*this, value, [] { return true; });
}

OpTest::OpTest(const char* names) {
  std::vector<std::string> list;
  std::istringstream text(names);
  for (std::string name; std::getline(text, name, '|');) {
    list.push_back(name);
  }
  *this = [list](const Node& node) { return std::count(list.begin(), list.end(), node.op) != 0; };
}

Pattern::Pattern(float number)
    : Pattern(
          any().where([=](Rewriter& graph, ValueId x) { return graph.scalar_of(x) == number; })) {}

Pattern::Pattern(OpTest test, Parts kind, std::vector<Pattern> parts, const char* name)
    : name_(name),
      test_(std::move(test)),
      kind_(kind),
      parts_(std::make_shared<std::vector<Pattern>>(std::move(parts))) {}

Pattern absent() {
  Pattern pattern;
  pattern.must_be_absent_ = true;
  return pattern;
}

Pattern operator|(const Pattern& first, const Pattern& second) {
  const OpTest either = [a = first.test_, b = second.test_](const Node& node) {
    return a(node) || b(node);
  };
  return {first.test_ && second.test_ ? either : OpTest(),
          Pattern::Parts::kAlternatives,
          {first, second}};
}

Pattern Pattern::where(const Condition& holds) const {
  Pattern narrowed = *this;
  narrowed.conditions_.push_back(holds);
  return narrowed;
}

Pattern Pattern::where(const std::function<bool(Rewriter&, ValueId)>& holds) const {
  return where([=](Rewriter& graph, ValueId x, Match&) { return holds(graph, x); });
}

Pattern Pattern::where(const std::function<bool(Rewriter&, const Node&)>& holds) const {
  return where([=](Rewriter& graph, ValueId x) {
    return graph.producer(x) != nullptr && holds(graph, *graph.producer(x));
  });
}

Pattern Pattern::unless(const Pattern& other) const {
  return where([=](Rewriter& graph, ValueId x) { return !other.match(graph, x); });
}

Pattern Pattern::dtype(DType wanted) const {
  return where([=](Rewriter& graph, ValueId x) { return graph[x].dtype == wanted; });
}

Pattern Pattern::rank(int wanted) const {
  return where([=](Rewriter& graph, ValueId x) { return graph.rank(x) == wanted; });
}

Pattern Pattern::known_rank() const {
  return where([](Rewriter& graph, ValueId x) { return graph.rank(x) >= 0; });
}

// A search that fails leaves the captures as they were. std::ref spares each Rest an allocation.
bool Pattern::search(Match& m, ValueId value, const Rest& rest) const {
  const Node* node = test_ ? m.graph_->producer(value) : nullptr;
  const ValueId* earlier = m.find(name_);
  if ((test_ && (node == nullptr || !test_(*node))) || (earlier != nullptr && *earlier != value) ||
      (value == kNoValue ? !conditions_.empty() : must_be_absent_)) {
    return false;
  }
  const size_t captured = m.captures_.size();
  if (earlier == nullptr && !name_.empty()) {
    m.captures_.emplace_back(name_, value);
  }
  const auto finish = [&] {
    const auto holds = [&](const auto& condition) { return condition(*m.graph_, value, m); };
    return std::all_of(conditions_.begin(), conditions_.end(), holds) && rest();
  };
  const auto fits = [&](const Pattern& other) { return other.search(m, value, std::ref(finish)); };
  const auto fits_inputs = [&](bool swapped) {
    return search_inputs(m, node, 0, swapped, std::ref(finish));
  };
  const bool found =
      kind_ == Parts::kAlternatives
          ? std::any_of(parts_->begin(), parts_->end(), fits)
          : fits_inputs(false) || (kind_ == Parts::kInputsInEitherOrder && fits_inputs(true));
  if (!found) {
    m.captures_.resize(captured);
  }
  return found;
}

bool Pattern::search_inputs(Match& m, const Node* node, size_t index, bool swapped,
                            const Rest& rest) const {
  if (!parts_ || index == parts_->size()) {
    return rest();
  }
  const auto later_inputs = [&] { return search_inputs(m, node, index + 1, swapped, rest); };
  const ValueId input = node->input(swapped ? 1 - index : index);
  return (*parts_)[index].search(m, input, std::ref(later_inputs));
}

Match Pattern::match(Rewriter& graph, ValueId value) const {
  Match m(graph, value);
  return m.fits(value, *this) ? m : Match(graph, kNoValue);
}

std::vector<Match> Pattern::matches(Rewriter& graph, ValueId value) const {
  std::vector<Match> ways;
  Match m(graph, value);
  search(m, value, [&] {
    ways.push_back(m);
    return false;
  });
  return ways;
}

RewriteRule Pattern::rewrite(std::function<ValueId(Rewriter&, Match&)> replace) const {
  return [pattern = *this, replace = std::move(replace)](Rewriter& graph, const Node& node) {
    ValueId replacement = kNoValue;
    // Most nodes are dismissed here, by their operator.
    if (!pattern.test_ || pattern.test_(node)) {
      Match m(graph, node.outputs[0]);
      const auto is_replaced = [&] { return (replacement = replace(graph, m)) != kNoValue; };
      pattern.search(m, node.outputs[0], std::ref(is_replaced));
    }
    return replacement;
  };
}

Pattern constant(const char* name) {
  return any(name).where([](Rewriter& graph, ValueId x) { return bool{graph[x].constant}; });
}

Pattern scalar(const char* name) {
  return any(name).where([](Rewriter& graph, ValueId x) { return graph.scalar_of(x).has_value(); });
}

Pattern vector_for(const char* x) {
  return any().where([=](Rewriter& graph, ValueId value, Match& m) {
    const Tensor& vector = graph[value].constant;
    return vector && vector.dtype() == DType::kFloat32 && vector.rank() >= 1 &&
           vector.rank() <= graph.rank(m[x]) && vector.shape().back() == vector.count() &&
           graph[m[x]].shape->back() == vector.count();
  });
}

}  // namespace samebits
