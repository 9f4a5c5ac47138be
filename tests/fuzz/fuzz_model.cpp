// An ONNX file is read, optimised and run; then it generates, or is quantized and run again.
#include "samebits/api/quantize_model.h"
#include "samebits/nodes/control_flow.h"
#include "samebits/onnx/onnx.h"
#include "samebits/ops/cast.h"
#include "samebits/runtime/decoder.h"
#include "samebits/runtime/describe.h"
#include "samebits/runtime/session.h"
#include "support.h"

namespace samebits {

namespace {

namespace fs = std::filesystem;

// Small whole numbers, which also serve as indices, masks and sizes.
Feeds feeds_for(const Graph& graph, int64_t free_size) {
  Feeds feeds;
  for (const Port& port : graph.inputs) {
    Shape shape;
    for (const Dim& dim : graph.values[port.value].shape.value_or(Dims{2, 2})) {
      shape.push_back(dim.is_constant() ? dim.value() : free_size);
    }
    Tensor numbers(DType::kUInt8, shape);
    for (int64_t i = 0; i < numbers.count(); ++i) {
      numbers.data<uint8_t>()[i] = (i + free_size) % 3;
    }
    feeds[port.name] = cast(fuzzing_context().pool, numbers, graph.values[port.value].dtype);
  }
  return feeds;
}

void run_with_each_size(Session& session) {
  for (const int64_t free_size : {3, 0}) {
    may_refuse([&] { session.run({}, feeds_for(session.graph(), free_size)); });
  }
}

void generate(const fs::path& path) {
  Decoder decoder(path, 8, 1, default_backend());
  Decoder::State state;
  decoder.feed(state, std::vector<int64_t>{1, 2}, 2);
  decoder.feed(state, std::vector<int64_t>{0}, 1);
}

// The variants are each format of weights with dynamic activations, and then int8 with static ones.
void quantize_and_run(const fs::path& path, const Feeds& feeds, size_t variant) {
  ModelQuantizer quantizer(fuzzing_context(), path);
  const std::vector<const Format*> formats = weight_formats();
  const Rule options{.weight_format = formats[variant % formats.size()],
                     .act_format = &format_of(DType::kInt8),
                     .act_static_scale = variant == formats.size()};
  std::vector<Rule> rules;
  for (const Layer& layer : quantizer.layers()) {
    rules.push_back(default_rule(layer, options));
  }
  quantizer.choose(fuzzing_context(), rules);
  quantizer.observe(feeds);
  const fs::path output = fs::temp_directory_path() / concat("samebits-fuzz-", getpid(), ".onnx");
  quantizer.write(fuzzing_context(), output, {&feeds, 1});
  may_refuse([&] {
    Session session(output, 1, default_backend());
    run_with_each_size(session);
  });
  fs::remove(output);
}

void use_model(std::string_view bytes) {
  const fs::path path = as_file(bytes);
  Session session(path, 1, default_backend());
  const Graph& graph = session.graph();
  for (const Node& node : graph.nodes) {
    summarize(graph, node);
  }
  run_with_each_size(session);
  if (graph.outputs.front().name == "logits") {
    may_refuse([&] { generate(path); });
  }
  if (has_node(graph,
               [](const Node& node) { return operator_of(node).fused || node.op == "Gather"; })) {
    quantize_and_run(path, feeds_for(graph, 2), bytes.size() % (weight_formats().size() + 1));
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  may_refuse([&] { use_model({data, size}); });
  return 0;
}

}  // namespace samebits
