#include "samebits/passes/pattern.h"

#include "support.h"

namespace samebits {

namespace {

// A graph with the inputs a, b and c, on which patterns are tried as a rule would try them.
class Patterns : public testing::Test {
 protected:
  ValueId input(const char* name) {
    const ValueId value = graph_.add_value(ValueInfo::of_shape(DType::kFloat32, {4}), name);
    graph_.inputs.push_back({name, value, {}});
    return value;
  }

  ValueId emit(const char* name, std::vector<ValueId> inputs) {
    return builder.emit(name, std::move(inputs));
  }

  // What `name` captures in each match that a rule is shown at `root`, if it declines them all.
  std::vector<ValueId> captures(const Pattern& pattern, ValueId root, const char* name) {
    std::vector<ValueId> captured;
    const std::array rules{pattern.rewrite([&](Rewriter&, Match& m) {
      if (m.value() == root) {
        captured.push_back(m.has(name) ? m[name] : kNoValue);
      }
      return kNoValue;
    })};
    rewritten(root, rules);
    return captured;
  }

  Graph rewritten(ValueId root, std::span<const RewriteRule> rules) {
    Graph copy = graph_;
    copy.outputs.push_back({"y", root, {}});
    ThreadPool pool(1);
    Rewriter::apply({default_backend(), pool}, copy, rules);
    return copy;
  }

  using Values = std::vector<ValueId>;
  Graph graph_;
  GraphBuilder builder{graph_};
  const ValueId a = input("a");
  const ValueId b = input("b");
  const ValueId c = input("c");
};

TEST_F(Patterns, ARepeatedNameMustCaptureTheSameValue) {
  const Pattern silu = "x" * op("Sigmoid", {"x"});
  const ValueId gate = emit("Sigmoid", {a});
  EXPECT_EQ(captures(silu, emit("Mul", {gate, a}), "x"), Values{a});
  EXPECT_EQ(captures(silu, emit("Mul", {gate, b}), "x"), Values{});
  EXPECT_EQ(captures(silu, emit("Add", {gate, a}), "x"), Values{});
}

TEST_F(Patterns, OnlyCommutativeOperatorsAreTriedInBothOrdersAndTheWrittenOrderComesFirst) {
  EXPECT_EQ(captures(any("x") + "y", emit("Add", {b, a}), "x"), (Values{b, a}));
  EXPECT_EQ(captures(any("x") - "y", emit("Sub", {b, a}), "x"), Values{b});
}

TEST_F(Patterns, ALaterFailureUndoesAnEarlierChoice) {
  const Pattern common_factor = any("x") * "p" + any("x") * "q";
  const ValueId sum = emit("Add", {emit("Mul", {a, c}), emit("Mul", {b, c})});
  EXPECT_EQ(captures(common_factor, sum, "x"), (Values{c, c}));
  EXPECT_EQ(captures(common_factor, sum, "p"), (Values{a, b}));
}

TEST_F(Patterns, AlternativesAreTriedInOrderAndLeaveNoCaptureBehind) {
  const Pattern pattern = op("Tanh|Erf", {op("Neg", {"x"}).as("negated") | "x"});
  const ValueId negated = emit("Neg", {a});
  const ValueId root = emit("Erf", {negated});
  EXPECT_EQ(captures(pattern, root, "x"), (Values{a, negated}));
  EXPECT_EQ(captures(pattern, root, "negated"), (Values{negated, kNoValue}));
}

TEST_F(Patterns, ConstantsAreToldApartByValueAndShape) {
  const ValueId square = emit("Pow", {a, builder.scalar(2)});
  EXPECT_EQ(captures(op("Pow", {"x", 2.0F}), square, "x"), Values{a});
  EXPECT_EQ(captures(op("Pow", {"x", 3.0F}), square, "x"), Values{});
  const ValueId scaled = emit("Mul", {builder.constant(Tensor::zeros(DType::kFloat32, {4})), a});
  EXPECT_EQ(captures("x" * vector_for("x"), scaled, "x"), Values{a});
  EXPECT_EQ(captures("x" * scalar(), scaled, "x"), Values{});
}

TEST_F(Patterns, AnInputThatIsLeftOutMeetsNoCondition) {
  const ValueId pair = builder.emit("Concat", {a, b}, {{"axis", int64_t{0}}});
  EXPECT_EQ(captures(op("Concat", {"x", present(), absent()}), pair, "x"), Values{a});
  EXPECT_EQ(captures(op("Concat", {"x", absent()}), pair, "x"), Values{});
  EXPECT_EQ(captures(op("Concat", {"x", any(), any().known_rank()}), pair, "x"), Values{});
}

TEST_F(Patterns, OnceRefusesAValueThatIsAlsoUsedElsewhere) {
  const Pattern pattern = op("Neg", {"x"}).once() + any();
  const ValueId negated = emit("Neg", {a});
  EXPECT_EQ(captures(pattern, emit("Add", {b, negated}), "x"), Values{a});
  EXPECT_EQ(captures(pattern, emit("Add", {emit("Tanh", {negated}), negated}), "x"), Values{});
}

TEST_F(Patterns, ARuleThatDeclinesIsShownTheNextMatch) {
  const std::array rules{(any("x") + "y").rewrite([&](Rewriter& graph, Match& m) {
    return m["x"] == b ? graph.emit("Sub", {m["x"], m["y"]}) : kNoValue;
  })};
  const Graph result = rewritten(emit("Add", {a, b}), rules);
  ASSERT_EQ(result.nodes.size(), 1U);
  EXPECT_EQ(result.nodes[0].op, "Sub");
  EXPECT_EQ(result.nodes[0].inputs, (Values{b, a}));
}

}  // namespace

}  // namespace samebits
