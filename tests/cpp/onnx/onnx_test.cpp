#include "samebits/onnx/onnx.h"

#include "samebits/nodes/builder.h"
#include "support.h"

namespace samebits {

namespace {

Graph graph_that_adds(const Tensor& weight) {
  Graph graph;
  const ValueId x = graph.add_value(ValueInfo::of_shape(DType::kFloat32, {1}));
  graph.inputs.push_back({"x", x, std::vector<DeclaredDim>{int64_t{1}}});
  GraphBuilder builder(graph);
  graph.outputs.push_back({"y", builder.emit("Add", {x, builder.constant(weight, "w")}), {}});
  return graph;
}

TEST(Onnx, WeightsPastTheFileLimitGoBesideTheModelAndComeBack) {
  const ScratchFolder folder;
  const Tensor weight = seeded_uniform({50, 100}, 1, 1);
  const int64_t written = write_onnx(graph_that_adds(weight), folder.path() / "m.onnx", 10000);
  EXPECT_LT(std::filesystem::file_size(folder.path() / "m.onnx"), 1000U);
  EXPECT_EQ(std::filesystem::file_size(folder.path() / "m.onnx.data"), 20000U);
  const LoadedModel loaded = read_onnx(folder.path() / "m.onnx");
  EXPECT_EQ(loaded.stored_bytes, written);
  EXPECT_TRUE(loaded.graph.values[loaded.graph.nodes[0].inputs[1]].constant.same_bytes(weight));
}

TEST(Onnx, EveryTruncationOfAFileIsRefused) {
  const ScratchFolder folder;
  const std::filesystem::path path = folder.path() / "m.onnx";
  for (int64_t size = write_onnx(graph_that_adds(seeded_uniform({4}, 1, 1)), path) - 1; size >= 0;
       --size) {
    std::filesystem::resize_file(path, size);
    EXPECT_THROW(read_onnx(path), ModelError) << size;
  }
}

}  // namespace

}  // namespace samebits
