#include "samebits/runtime/plan.h"

#include "samebits/nodes/builder.h"
#include "samebits/runtime/arena_layout.h"
#include "support.h"

namespace samebits {

namespace {

TEST(ArenaLayout, JoinsFreedNeighboursAndReusesThem) {
  ArenaLayout arena;
  const int64_t a = arena.take(64);
  const int64_t b = arena.take(100);
  const int64_t c = arena.take(64);
  arena.take(64);
  arena.give_back(a, 64);
  arena.give_back(c, 64);
  arena.give_back(b, 100);
  EXPECT_EQ(arena.take(256), 0);
  EXPECT_EQ(arena.bytes(), 320);
}

// Looking at every hole for each buffer would take 5 * 10^9 steps.
TEST(ArenaLayout, FindsTheSmallestHoleAmongVeryMany) {
  constexpr int64_t kHoles = 100'000;
  const auto size_of_hole = [](int64_t index) { return 64 * (kHoles - index / 2); };
  ArenaLayout arena;
  std::vector<int64_t> offsets;
  for (int64_t index = 0; index < kHoles; ++index) {
    offsets.push_back(arena.take(size_of_hole(index)));
    arena.take(1);  // keeps the holes apart
  }
  const int64_t end = arena.bytes();
  for (int64_t index = 0; index < kHoles; ++index) {
    arena.give_back(offsets[index], size_of_hole(index));
  }
  // Each size has two holes, of which the earlier goes first. Smaller ones lie further back.
  for (int64_t index = kHoles - 2; index >= 0; index -= 2) {
    ASSERT_EQ(arena.take(size_of_hole(index)), offsets[index]);
    ASSERT_EQ(arena.take(size_of_hole(index)), offsets[index + 1]);
  }
  EXPECT_EQ(arena.bytes(), end);
}

TEST(ArenaLayout, SplitsAHoleAndGrowsIntoTheLastOne) {
  ArenaLayout arena;
  arena.give_back(arena.take(256), 256);
  EXPECT_EQ(arena.take(64), 0);
  EXPECT_EQ(arena.take(256), 64);
  EXPECT_EQ(arena.take(64), 320);
}

TEST(Plan, AChainNeedsTwoBuffersAndNoStepForShapeArithmetic) {
  Graph graph;
  const ValueId x = graph.add_value({DType::kFloat32, Dims{Dim::named("n")}, {}, {}});
  graph.inputs.push_back({"x", x, {}});
  GraphBuilder builder(graph);
  ValueId y = x;
  for (int layer = 0; layer < 50; ++layer) {
    y = builder.emit("Reshape", {builder.emit("Tanh", {y}), builder.emit("Shape", {x})});
  }
  graph.outputs.push_back({"y", y, {}});
  ThreadPool pool(1);
  const Plan plan = make_plan({default_backend(), pool}, graph, std::vector{Shape{1024}});
  EXPECT_EQ(plan.steps.size(), 100U);
  EXPECT_EQ(plan.arena_bytes, 2 * 4096);
}

}  // namespace

}  // namespace samebits
