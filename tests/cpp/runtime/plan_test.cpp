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
