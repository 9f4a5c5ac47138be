// Whole models against committed digests, which every build must match: x86 and Arm, g++ and clang.
// If the digest of an output must change, so must kArithmeticVersion.
#include "samebits/api/quantize_model.h"
#include "samebits/files/file.h"
#include "samebits/nodes/builder.h"
#include "samebits/onnx/onnx.h"
#include "samebits/ops/sampling.h"
#include "samebits/runtime/decoder.h"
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

// A stem, a residual block with a depthwise filter and a gate, a transposed convolution, and a
// head.
Graph float_image_model() {
  Graph graph;
  const ValueId images =
      graph.add_value(ValueInfo::of_shape(DType::kFloat32, {kSamples, 3, 17, 19}));
  graph.inputs.push_back({"images", images, std::vector<DeclaredDim>{kSamples, 3, 17, 19}});
  GraphBuilder builder(graph);
  uint64_t seed = 0;
  const auto weight = [&](const Shape& shape) {
    return builder.constant(seeded_uniform(shape, ++seed, 0.3F));
  };
  const Attributes padded{{"pads", Ints{1, 1, 1, 1}}, {"kernel_shape", Ints{3, 3}}};
  Attributes depthwise = padded;
  depthwise["group"] = int64_t{21};
  ValueId x = builder.emit("Conv", {images, weight({21, 3, 3, 3}), weight({21})},
                           {{"strides", Ints{2, 2}}});
  x = builder.emit("MaxPool", {builder.emit("Relu", {x})}, padded);
  ValueId y =
      builder.emit("HardSwish", {builder.emit("Conv", {x, weight({21, 1, 3, 3})}, depthwise)});
  const ValueId gate =
      builder.emit("Conv", {builder.emit("GlobalAveragePool", {y}), weight({21, 21, 1, 1})});
  y = builder.emit("Add", {x, builder.emit("Mul", {y, builder.emit("Sigmoid", {gate})})});
  y = builder.emit("ConvTranspose", {builder.emit("Concat", {x, y}, {{"axis", int64_t{1}}}),
                                     weight({42, 9, 2, 2}), weight({9})});
  y = builder.emit("Flatten", {builder.emit("AveragePool", {y}, padded)});
  graph.outputs.push_back({"y", builder.emit("MatMul", {y, weight({810, 10})}), {}});
  return graph;
}

void quantize_on(const Context& context, const fs::path& source, const fs::path& output,
                 std::string_view weights, bool is_static, const Feeds& feeds) {
  ModelQuantizer quantizer(context, source);
  const Rule options{.weight_format = &format_named(weights),
                     .act_format = &format_named("int8"),
                     .act_static_scale = is_static};
  std::vector<Rule> rules;
  for (const Layer& layer : quantizer.layers()) {
    rules.push_back(default_rule(layer, options));
  }
  quantizer.choose(context, rules);
  quantizer.observe(feeds);
  quantizer.write(context, output, {&feeds, 1});
}

TEST(Digest, OfAQuantizedImageModelAndOfItsOutputsIsTheCommittedOne) {
  const ScratchFolder folder;
  const fs::path source = folder.path() / "float.onnx";
  const fs::path quantized = folder.path() / "int8.onnx";
  write_onnx(float_image_model(), source);
  const Feeds feeds{{"images", seeded_uniform({kSamples, 3, 17, 19}, 99, 2)}};
  on_every_backend([&](const Context& context) {
    EXPECT_EQ(digest_of_outputs(context, source, feeds), "25ca04d58c4fcf0d");
    quantize_on(context, source, quantized, "int8", true, feeds);
    EXPECT_EQ(digest_of_file(quantized), "d49687ff473117e7");
    EXPECT_EQ(digest_of_outputs(context, quantized, feeds), "2e51440580985dae");
    EXPECT_EQ(digest_of_outputs(context, SAMEBITS_TEST_DATA "/images-static-v1.onnx", feeds),
              "2e51440580985dae");
    quantize_on(context, source, quantized, "int8", false, feeds);
    EXPECT_EQ(digest_of_file(quantized), "a9d9929844f749ef");
    EXPECT_EQ(digest_of_outputs(context, quantized, feeds), "0c4992ccd5e4b217");
    EXPECT_EQ(digest_of_outputs(context, SAMEBITS_TEST_DATA "/images-dynamic-v1.onnx", feeds),
              "0c4992ccd5e4b217");
  });
}

std::string digest_of_sampled_logits(const Context& context, const fs::path& model) {
  Decoder decoder(model, 64, context.pool.threads(), context.kernels);
  Decoder::State state;
  std::vector<int64_t> tokens{3, 1, 4, 1, 5};
  Digest digest;
  for (int64_t step = 0; step < kTokens; ++step) {
    const Tensor logits = decoder.feed(state, tokens, 1);
    digest.add(logits);
    tokens = {sample_token(context.kernels, std::span(logits.data<float>(), logits.count()),
                           {2, 20, 0.9F, 7}, step)};
  }
  return digest.hex();
}

TEST(Digest, OfCuredDecodersAndOfWhatTheySampleIsTheCommittedOne) {
  const ScratchFolder folder;
  // One block of Llama, with two heads that share their keys.
  const fs::path source = SAMEBITS_TEST_DATA "/decoder-float-v1.onnx";
  const fs::path quantized = folder.path() / "int4.onnx";
  const Tensor no_past(DType::kFloat32, {kSamples, 1, 0, 16});
  const Feeds feeds{{"input_ids", token_ids()},
                    {"position_ids", token_ids()},
                    {"attention_mask", for_each_token([](int64_t) { return 1; })},
                    {"past_key_values.0.key", no_past},
                    {"past_key_values.0.value", no_past}};
  on_every_backend([&](const Context& context) {
    quantize_on(context, source, quantized, "int4", false, feeds);
    EXPECT_EQ(digest_of_file(quantized), "437ca7689e6050f5");
    EXPECT_EQ(digest_of_sampled_logits(context, quantized), "ad1cf2012a3d1366");
    EXPECT_EQ(digest_of_sampled_logits(context, SAMEBITS_TEST_DATA "/decoder-int4-v1.onnx"),
              "1b12f8d42a03d6f5");
    quantize_on(context, source, quantized, "trellis3", false, feeds);
    EXPECT_EQ(digest_of_file(quantized), "59e61900212e3d3e");
    quantize_on(context, source, quantized, "q4_1", false, feeds);
    EXPECT_EQ(digest_of_file(quantized), "5805c02b7d29199f");
  });
}

TEST(Digest, OfWhatAStoredDecoderWithFusedOperatorsSamplesIsTheCommittedOne) {
  on_every_backend([&](const Context& context) {
    EXPECT_EQ(digest_of_sampled_logits(context, SAMEBITS_TEST_DATA "/decoder-functions-v1.onnx"),
              "d2ffd6fbe613a952");
  });
}

// Its layers have every trellis and every table of values, and its tied table is rotated.
TEST(Digest, OfWhatAStoredDecoderInEveryFormatSamplesIsTheCommittedOne) {
  on_every_backend([&](const Context& context) {
    EXPECT_EQ(digest_of_sampled_logits(context, SAMEBITS_TEST_DATA "/decoder-low-bits-v1.onnx"),
              "bc732b92f459270f");
  });
}

// A Mixtral with a window and each of GGUF's blocks, a Gemma 2, and a Phi-3 that outgrows its
// short context.
TEST(Digest, OfWhatStoredDecodersOfOtherFamiliesSampleIsTheCommittedOne) {
  on_every_backend([&](const Context& context) {
    EXPECT_EQ(digest_of_sampled_logits(context, SAMEBITS_TEST_DATA "/decoder-experts-v1.onnx"),
              "96fa06f971e9ac03");
    EXPECT_EQ(digest_of_sampled_logits(context, SAMEBITS_TEST_DATA "/decoder-capped-v1.onnx"),
              "a4f5830199973bdb");
    EXPECT_EQ(digest_of_sampled_logits(context, SAMEBITS_TEST_DATA "/decoder-long-v1.onnx"),
              "41d541d9a3543694");
  });
}

// Between them and the encoder below, they have each function of attention in integers.
TEST(Digest, OfWhatStoredDecodersWithIntegerAttentionSampleIsTheCommittedOne) {
  on_every_backend([&](const Context& context) {
    EXPECT_EQ(digest_of_sampled_logits(context, SAMEBITS_TEST_DATA "/decoder-integer-int8-v1.onnx"),
              "35d6d1260db04917");
    EXPECT_EQ(
        digest_of_sampled_logits(context, SAMEBITS_TEST_DATA "/decoder-integer-capped-v1.onnx"),
        "649d462708fcfc0b");
    EXPECT_EQ(digest_of_sampled_logits(context,
                                       SAMEBITS_TEST_DATA "/decoder-integer-capped-int8-v1.onnx"),
              "81ec324d56545fab");
  });
}

TEST(Digest, OfNoiseAndOfItsSpectraIsTheCommittedOne) {
  Graph graph;
  GraphBuilder builder(graph);
  const auto number = [&](int64_t value) {
    return builder.constant(Tensor::filled(DType::kInt64, {}, value));
  };
  const auto add_output = [&](const char* op, std::vector<ValueId> inputs) {
    graph.outputs.push_back({op, builder.emit(op, std::move(inputs)), {}});
    return graph.outputs.back().value;
  };
  const ValueId like = builder.constant(Tensor::zeros(DType::kFloat32, {3, 2048, 1}));
  const ValueId normal = add_output("RandomNormalLike", {like});
  const ValueId uniform = add_output("RandomUniformLike", {like});
  add_output("DFT", {normal});
  add_output("STFT", {normal, number(5), kNoValue, number(20)});
  for (const char* op : {"Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"}) {
    add_output(op, {uniform});
  }
  add_output("Acosh", {builder.emit("Exp", {uniform})});
  on_every_backend([&](const Context& context) {
    Digest digest;
    for (const Tensor& output : Session(graph, context).run({}, {}, {.seed = 7})) {
      digest.add(output);
    }
    EXPECT_EQ(digest.hex(), "19809c606a34a34e");
  });
}

TEST(Digest, OfAStoredEncodersOutputsIsTheCommittedOne) {
  const Feeds feeds{{"input_ids", token_ids()},
                    {"attention_mask", for_each_token([](int64_t id) { return id % 5 != 4; })},
                    {"token_type_ids", for_each_token([](int64_t id) { return id % 2; })}};
  on_every_backend([&](const Context& context) {
    EXPECT_EQ(digest_of_outputs(context, SAMEBITS_TEST_DATA "/encoder-int8-v1.onnx", feeds),
              "f822e73d46dcc867");
    EXPECT_EQ(digest_of_outputs(context, SAMEBITS_TEST_DATA "/encoder-integer-v1.onnx", feeds),
              "0a81e322d276fa69");
  });
}

TEST(Digest, OfAQuantizedTextModelAndOfItsOutputsIsTheCommittedOne) {
  const ScratchFolder folder;
  const fs::path source = folder.path() / "float.onnx";
  const fs::path quantized = folder.path() / "int8.onnx";
  write_onnx(float_text_model(), source);
  const Feeds feeds{{"ids", token_ids()}};
  on_every_backend([&](const Context& context) {
    EXPECT_EQ(quantize_model(context, source, quantized).cures.size(), 3U);
    EXPECT_EQ(digest_of_file(quantized), "575c539763ba6899");
    EXPECT_EQ(digest_of_outputs(context, source, feeds), "7550f23441b0157b");
    EXPECT_EQ(digest_of_outputs(context, quantized, feeds), "327dc3f76b3f50df");
  });
}

}  // namespace

}  // namespace samebits
