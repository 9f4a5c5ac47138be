// Quantizes a float model into an ONNX file.
#pragma once
#include "samebits/onnx/onnx.h"
#include "samebits/quantize/quantizer.h"

namespace samebits {

struct QuantizeReport {
  int64_t input_bytes = 0;
  int64_t output_bytes = 0;
  // For each layer, the names of the cures that it got.
  std::vector<std::vector<std::string>> cures;
  // For each layer, the size of its weight with its scales.
  std::vector<int64_t> weight_bytes = {};
};

// A Quantizer that reads and writes files. write() takes the place of quantize().
class ModelQuantizer : public Quantizer {
 public:
  ModelQuantizer(const Context& context, const std::filesystem::path& source,
                 Attention attention = Attention::kFloat32)
      : ModelQuantizer(context, read_onnx(source), source.string(), attention) {}
  ModelQuantizer(const Context& context, LoadedModel model, std::string_view name,
                 Attention attention = Attention::kFloat32)
      : Quantizer(context, std::move(model.graph), name, attention),
        input_bytes_(model.stored_bytes) {}

  using Quantizer::choose;
  // For anything that converts to a Rule, as release 0.1's LayerChoice does.
  template <typename Choice>
  void choose(const Context& context, const std::vector<Choice>& choices) {
    Quantizer::choose(context, {choices.begin(), choices.end()});
  }

  QuantizeReport write(const Context& context, const std::filesystem::path& output,
                       std::span<const Feeds> samples = {}, const Cures& cures = {},
                       const WalkOptions& options = {});

 private:
  int64_t input_bytes_;
};

// With int8 weights and dynamic activations, which need no data.
QuantizeReport quantize_model(const Context& context, const std::filesystem::path& source,
                              const std::filesystem::path& output);

}  // namespace samebits
