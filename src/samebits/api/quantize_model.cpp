#include "samebits/api/quantize_model.h"

#include "samebits/onnx/portable.h"

namespace samebits {

QuantizeReport ModelQuantizer::write(const Context& context, const std::filesystem::path& output,
                                     std::span<const Feeds> samples, const Cures& cures,
                                     const WalkOptions& options) {
  QuantizedGraph quantized = quantize(context, samples, cures, options);
  make_portable(quantized.graph);
  return {input_bytes_, write_onnx(quantized.graph, output), quantized.cures,
          quantized.weight_bytes};
}

QuantizeReport quantize_model(const Context& context, const std::filesystem::path& source,
                              const std::filesystem::path& output) {
  ModelQuantizer quantizer(context, source, Attention::kInt16);
  const Format& int8 = format_of(DType::kInt8);
  std::vector<Rule> rules;
  for (const Layer& layer : quantizer.layers()) {
    rules.push_back(default_rule(layer, {.weight_format = &int8, .act_format = &int8}));
  }
  quantizer.choose(context, std::move(rules));
  return quantizer.write(context, output);
}

}  // namespace samebits
