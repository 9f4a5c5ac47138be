// Whole models against committed digests, which every build must match: x86 and Arm, g++ and clang.
// If the digest of an output must change, so must kArithmeticVersion.
#include "samebits/io/file.h"
#include "samebits/io/onnx.h"
#include "samebits/nodes/builder.h"
#include "samebits/quantize/quantize_model.h"
#include "samebits/runtime/session.h"
#include "support.h"

namespace samebits {

namespace {

namespace fs = std::filesystem;

constexpr int64_t kSamples = 2;
constexpr int64_t kTokens = 21;
constexpr int64_t kVocabulary = 32;

std::string digest_of_file(const fs::path& path) {
  const MappedFile file(path);
  Digest digest;
  digest.add(Tensor(DType::kUInt8, {std::ssize(file.bytes())}, file.bytes().data()));
  return digest.hex();
}

std::string digest_of_outputs(const Context& context, const fs::path& model, const Feeds& feeds) {
  Session session(model, context.pool.threads(), context.kernels);
  Digest digest;
  for (const Tensor& output : session.run({}, feeds)) {
    digest.add(output);
  }
  return digest.hex();
}

// function(id) for each of a fixed batch's token ids.
template <typename Function>
Tensor for_each_token(Function function) {
  Tensor tensor(DType::kInt64, {kSamples, kTokens});
  for (int64_t i = 0; i < tensor.count(); ++i) {
    tensor.data<int64_t>()[i] = function(i * 7 % kVocabulary);
  }
  return tensor;
}

Tensor token_ids() { return for_each_token(std::identity()); }

// An embedding table and two layers, with sizes that leave a tail in every kernel.
Graph float_text_model() {
  constexpr int64_t kWidth = 37;
  constexpr int64_t kInner = 75;
  Graph graph;
  const ValueId ids = graph.add_value(ValueInfo::of_shape(DType::kInt64, {kSamples, kTokens}));
  graph.inputs.push_back({"ids", ids, std::vector<DeclaredDim>{kSamples, kTokens}});
  GraphBuilder builder(graph);
  uint64_t seed = 0;
  const auto weight = [&](const Shape& shape) {
    ++seed;
    return builder.constant(seeded_uniform(shape, seed, 0.5F), concat("weight", seed));
  };
  const ValueId embedded = builder.emit("Gather", {weight({kVocabulary, kWidth}), ids});
  ValueId y = builder.emit("MatMul", {embedded, weight({kWidth, kInner})});
  y = builder.emit("Add", {y, weight({kInner})});
  y = builder.emit("Gelu", {y});
  y = builder.emit("MatMul", {y, weight({kInner, kWidth})});
  y = builder.emit("Add", {y, embedded});
  y = builder.emit("LayerNormalization", {y, weight({kWidth}), weight({kWidth})});
  graph.outputs.push_back({"y", y, {}});
  return graph;
}

TEST(Digest, OfAStoredEncodersOutputsIsTheCommittedOne) {
  const Feeds feeds{{"input_ids", token_ids()},
                    {"attention_mask", for_each_token([](int64_t id) { return id % 5 != 4; })},
                    {"token_type_ids", for_each_token([](int64_t id) { return id % 2; })}};
  on_every_backend([&](const Context& context) {
    EXPECT_EQ(digest_of_outputs(context, SAMEBITS_TEST_DATA "/encoder-int8-v1.onnx", feeds),
              "f822e73d46dcc867");
  });
}

TEST(Digest, OfAQuantizedTextModelAndOfItsOutputsIsTheCommittedOne) {
  const ScratchFolder folder;
  const fs::path source = folder.path() / "float.onnx";
  const fs::path quantized = folder.path() / "int8.onnx";
  write_onnx(float_text_model(), source);
  const Feeds feeds{{"ids", token_ids()}};
  on_every_backend([&](const Context& context) {
    EXPECT_EQ(quantize_model(context, source, quantized).layers.size(), 3U);
    EXPECT_EQ(digest_of_file(quantized), "4e5cfacfecd0cab2");
    EXPECT_EQ(digest_of_outputs(context, source, feeds), "7550f23441b0157b");
    EXPECT_EQ(digest_of_outputs(context, quantized, feeds), "bcd68f367932d9bf");
  });
}

}  // namespace

}  // namespace samebits
