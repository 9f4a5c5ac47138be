// GELU is x/2 (1 + gate(x)), where the gate is erf(x / sqrt 2) or its approximation by tanh.
//
// Exporters order and group the arithmetic in many ways, so the expression is multiplied out and
// its coefficients are compared.
#include <cmath>
#include <numbers>

#include "samebits/base/half.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

constexpr int kDeepestExpression = 5;
constexpr double kTolerance = 1e-5;

// Each coefficient, under its powers of x and of the gate.
using Polynomial = std::map<std::pair<int, int>, double>;

Polynomial multiplied(const Polynomial& a, const Polynomial& b) {
  Polynomial result;
  for (const auto& [left, p] : a) {
    for (const auto& [right, q] : b) {
      result[{left.first + right.first, left.second + right.second}] += p * q;
    }
  }
  return result;
}

bool is_polynomial_step(const Node& node) {
  return node.op == "Add" || node.op == "Mul" || node.op == "Div" || node.op == "Pow";
}

// `value` multiplied out, if at most `depth` steps make it from x, the gate and constants.
std::optional<Polynomial> expand(Rewriter& graph, ValueId value, ValueId x, ValueId gate,
                                 int depth) {
  if (value == x || value == gate) {
    return Polynomial{{value == x ? std::pair(1, 0) : std::pair(0, 1), 1}};
  }
  if (const std::optional<float> constant = graph.scalar_of(value)) {
    return Polynomial{{{0, 0}, *constant}};
  }
  const Node* node = graph.producer(value);
  if (depth == 0 || node == nullptr || !is_polynomial_step(*node)) {
    return std::nullopt;
  }
  std::optional<Polynomial> a = expand(graph, node->input(0), x, gate, depth - 1);
  const std::optional<Polynomial> b =
      a ? expand(graph, node->input(1), x, gate, depth - 1) : std::nullopt;
  const std::optional<float> constant = graph.scalar_of(node->input(1));
  if (!b || (node->op == "Div" && !constant) || (node->op == "Pow" && constant != 3.0F)) {
    return std::nullopt;
  }
  if (node->op == "Add") {
    for (const auto& [powers, coefficient] : *b) {
      (*a)[powers] += coefficient;
    }
    return a;
  }
  if (node->op == "Pow") {
    return multiplied(*a, multiplied(*a, *a));
  }
  return multiplied(*a, node->op == "Mul" ? *b : Polynomial{{{0, 0}, 1.0 / *constant}});
}

bool matches(const std::optional<Polynomial>& found, const Polynomial& wanted) {
  return found && std::equal(found->begin(), found->end(), wanted.begin(), wanted.end(),
                             [](const auto& a, const auto& b) {
                               return a.first == b.first &&
                                      std::abs(a.second - b.second) <= kTolerance * b.second;
                             });
}

// Polynomial arithmetic, at most `steps` nodes deep, of which `term` is a part.
Pattern containing(const Pattern& term, int steps) {
  return steps == 0 ? term
                    : term | either_order(is_polynomial_step, containing(term, steps - 1), any());
}

bool is_gate_of(Rewriter& graph, const Node& gate, ValueId x) {
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = 0.044715;
  const std::optional<Polynomial> found =
      expand(graph, gate.input(0), x, kNoValue, kDeepestExpression);
  // A model that was saved in float16 has the constants rounded to that.
  const auto matches_with = [&](double (*stored)(double)) {
    if (gate.op == "Erf") {
      return matches(found, {{{1, 0}, 1 / stored(std::numbers::sqrt2)}}) ||
             matches(found, {{{1, 0}, stored(1 / std::numbers::sqrt2)}});
    }
    return matches(found, {{{1, 0}, stored(kSlope)}, {{3, 0}, stored(kSlope) * stored(kCubic)}});
  };
  return matches_with([](double c) { return c; }) || matches_with([](double c) -> double {
           return float_from_half(half_from_float(static_cast<float>(c)));
         });
}

}  // namespace

RewriteRule fuse_gelu() {
  const auto product_with = [](const Pattern& term) {
    return either_order("Mul|Div", containing(term, 2), any());
  };
  const Pattern with_x = product_with("x");
  return product_with(op("Erf|Tanh").as("gate")).rewrite([=](Rewriter& graph, Match& m) {
    const Node& gate = m.node("gate");
    for (const Match& candidate : with_x.matches(graph, m.value())) {
      const ValueId x = candidate["x"];
      if (graph.same_shape(x, m.value()) && is_gate_of(graph, gate, x) &&
          matches(expand(graph, m.value(), x, m["gate"], kDeepestExpression + 1),
                  {{{1, 0}, 0.5}, {{1, 1}, 0.5}})) {
        return graph.emit("Gelu", {x},
                          {{"approximate", std::string(gate.op == "Erf" ? "none" : "tanh")}});
      }
    }
    return gate.op == "Erf"
               ? graph.report("GELU", gate,
                              "the arithmetic around Erf is not x/2 (1 + erf(x / sqrt 2))")
               : kNoValue;
  });
}

}  // namespace samebits
