// Quantizes a float model's file.
#pragma once
#include <filesystem>
#include <memory>

#include "samebits/onnx/onnx.h"
#include "samebits/quantize/rewrite.h"
#include "samebits/quantize/samples.h"

namespace samebits {

struct QuantizeReport {
  int64_t input_bytes = 0;
  int64_t output_bytes = 0;
  // For each layer, the names of the cures that it got.
  std::vector<std::vector<std::string>> cures;
};

// In order: choose(); observe() for each batch, if needs_ranges(); write(). The three may then be
// repeated with other choices.
class ModelQuantizer {
 public:
  // Throws ModelError if the model is quantized already, or has nothing to quantize.
  ModelQuantizer(const Context& context, LoadedModel source, std::string name);
  ModelQuantizer(const Context& context, const std::filesystem::path& source)
      : ModelQuantizer(context, read_onnx(source), source.string()) {}

  const std::vector<Layer>& layers() const { return layers_; }

  // One for each layer.
  void choose(const Context& context, std::vector<LayerChoice> choices);

  bool needs_ranges() const { return ranges_ != nullptr; }
  void observe(const Feeds& feeds);

  // The cures learn from `samples`, which may be empty. Weights are read, quantized and dropped one
  // layer at a time.
  QuantizeReport write(const Context& context, const std::filesystem::path& output,
                       std::span<const Feeds> samples = {}, const Cures& cures = {});

 private:
  Graph& graph(const Context& context);

  LoadedModel source_;
  std::string name_;
  // write() uses it up, and it is then copied from the source again.
  std::optional<Graph> graph_;
  std::vector<Layer> layers_;

  std::vector<LayerChoice> choices_;
  StaticPlan plan_;
  std::unique_ptr<RangeCollector> ranges_;
};

// With int8 weights and dynamic activations, which need no data.
QuantizeReport quantize_model(const Context& context, const std::filesystem::path& source,
                              const std::filesystem::path& output);

}  // namespace samebits
