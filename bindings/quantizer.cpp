// The quantizer, and the measurements of what it loses.
#include <nanobind/stl/function.h>

#include "bindings.h"
#include "samebits/api/quantize_model.h"
#include "samebits/ops/sampling.h"
#include "samebits/quantize/layer_errors.h"
#include "samebits/runtime/layerwise.h"

namespace samebits {

namespace {

// The result is indexed by output, then by batch.
std::vector<std::vector<Tensor>> run_graph_layerwise(const Context& context, LoadedModel& model,
                                                     const std::vector<std::string>& names,
                                                     const std::vector<Feeds>& batches) {
  Graph graph = std::exchange(model.graph, {});
  const std::vector<Port> ports = std::exchange(graph.outputs, {});
  for (const std::string& name : names) {
    const auto port = std::find_if(ports.begin(), ports.end(),
                                   [&](const Port& output) { return output.name == name; });
    if (port == ports.end()) {
      throw ValueError("the model has no output '", name, "'");
    }
    graph.outputs.push_back(*port);
  }
  std::vector<std::vector<Tensor>> results(names.size());
  run_layerwise(context, std::move(graph), batches,
                [&](size_t output, std::span<const Tensor> tensors) {
                  for (const Tensor& tensor : tensors) {
                    results[output].push_back(tensor.clone());
                  }
                });
  return results;
}

// Each row has the signal, the noise, the total and the cosine of one index of the axis.
Tensor compare_along(const Tensor& expected, const Tensor& actual, int axis) {
  const nb::gil_scoped_release released;
  const std::vector<Difference> differences = differences_along(expected, actual, axis);
  Tensor table(DType::kFloat64, {std::ssize(differences), 4});
  auto* next = table.data<double>();
  for (const Difference& difference : differences) {
    for (const double value :
         {difference.signal, difference.noise, difference.total, difference.cosine()}) {
      *next++ = value;
    }
  }
  return table;
}

// A token for each row of logits, at a temperature of 1. Row i draws with the seed `seed` + i.
Ints sample_tokens(const Context& context, const Tensor& logits, uint64_t seed, int64_t position) {
  if (logits.dtype() != DType::kFloat32 || logits.rank() != 2) {
    throw ValueError("the logits are ", logits.dtype(), logits.shape(),
                     "; they must be a float32 matrix");
  }
  const int64_t size = logits.shape()[1];
  Ints tokens(logits.shape()[0]);
  context.pool.run(std::ssize(tokens), [&](int64_t row) {
    tokens[row] = sample_token(context.kernels, std::span(logits.data<float>() + row * size, size),
                               {.temperature = 1, .seed = seed + row}, position);
  });
  return tokens;
}

// What the quantizer takes and gives.
void bind_quantizer_types(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Layer>(module, "Layer")
      .def_prop_ro("name", [](const Layer& layer) { return text(layer.name); })
      .def_ro("op", &Layer::op)
      .def_prop_ro("shape",
                   [](const Layer& own) { return Ints(own.shape.begin(), own.shape.end()); })
      .def_ro("refusal", &Layer::refusal)
      .def_ro("table", &Layer::table)
      .def_ro("float_bytes", &Layer::float_bytes)
      .def("takes_gptq",
           [](const Layer& layer, const Rule& rule, const Cures& cures) {
             return rule.weight_format != nullptr && takes_gptq({layer, rule}, cures);
           })
      .def("default_rule", default_rule)
      .def("fit_rule", fit_rule);
  nb::class_<Cures>(module, "Cures")
      .def(nb::init<bool, bool, bool, bool>(), "smooth"_a, "bias"_a, "gptq"_a, "gptq_for_int8"_a)
      .def("flags", [](const Cures& own) {
        return std::tuple(own.smoothing, own.bias_correction, own.feedback_for_int4,
                          own.feedback_for_int8);
      });
  nb::class_<Probes>(module, "Probes")
      .def(nb::init<std::vector<Feeds>, std::vector<std::string>, bool>());
  nb::class_<Journal>(module, "Journal")
      .def(nb::init<>())
      .def(nb::init<std::filesystem::path, std::string>());
  nb::class_<BitBudget>(module, "BitBudget")
      .def("range", &BitBudget::range)
      .def("trial_rules", &BitBudget::trial_rules)
      .def("choose", [](const BitBudget& self, double bits,
                        const std::vector<double>& losses) { return self.choose(bits, losses); })
      .def("curve", [](const BitBudget& self, double bits, const std::vector<double>& losses) {
        return self.curve(bits, losses);
      });
  nb::class_<QuantizeReport>(module, "QuantizeReport")
      .def_ro("input_bytes", &QuantizeReport::input_bytes)
      .def_ro("output_bytes", &QuantizeReport::output_bytes)
      .def_ro("cures", &QuantizeReport::cures)
      .def_ro("weight_bytes", &QuantizeReport::weight_bytes);
  nb::class_<LayerError>(module, "LayerError")
      .def_ro("layer", &LayerError::layer)
      .def_ro("weights", &LayerError::weights)
      .def_ro("activations", &LayerError::activations)
      .def_ro("bytes", &LayerError::bytes)
      .def_prop_ro("signal", [](const LayerError& error) { return error.own.signal; })
      .def_prop_ro("noise", [](const LayerError& error) { return error.own.noise; })
      .def_ro("effect", &LayerError::effect)
      .def_ro("input_outlier", &LayerError::input_outlier)
      .def_ro("outlier_channel", &LayerError::outlier_channel)
      .def_ro("weight_outlier", &LayerError::weight_outlier)
      .def_ro("uses", &LayerError::uses);
}

}  // namespace

void bind_quantizer(nb::module_& module) {
  using Batches = const std::vector<Feeds>&;
  using namespace nb::literals;
  bind_quantizer_types(module);
  nb::class_<ModelQuantizer>(module, "ModelQuantizer")
      .def("__init__",
           with_context([](const Context& context, ModelQuantizer* self, LoadedModel& source,
                           const std::string& name, bool has_integer_attention) {
             new (self)
                 ModelQuantizer(context, std::exchange(source, {}), name,
                                has_integer_attention ? Attention::kInt16 : Attention::kFloat32);
           }))
      .def("layers", &ModelQuantizer::layers, nb::rv_policy::copy)
      .def("choose",
           with_context([](const Context& context, ModelQuantizer& self,
                           const std::vector<Rule>& rules) { self.choose(context, rules); }))
      .def("use_int8_cache", &ModelQuantizer::use_int8_cache)
      .def("needs_ranges", &ModelQuantizer::needs_ranges)
      .def("observe", &ModelQuantizer::observe, Released())
      .def("weight_count", &ModelQuantizer::weight_count)
      .def("bit_budget", &ModelQuantizer::bit_budget)
      .def("layer_losses",
           with_context([](const Context& context, ModelQuantizer& self, Batches samples,
                           const Cures& cures, const Probes& probes, const OnProgress& progress) {
             return self.layer_losses(context, samples, cures, probes, progress);
           }))
      .def("quantize_weights",
           with_context([](const Context& context, ModelQuantizer& self, Batches samples,
                           const Cures& cures, const OnProgress& progress, const Journal& journal) {
             std::vector<std::optional<std::pair<QTensor, std::vector<std::string>>>> weights;
             for (const auto& result :
                  self.quantize_weights(context, samples, cures, {progress, journal})) {
               weights.push_back(result ? std::optional(std::pair(*result->weight, result->cures))
                                        : std::nullopt);
             }
             return weights;
           }))
      .def("write",
           with_context([](const Context& context, ModelQuantizer& self,
                           const std::filesystem::path& output, Batches samples, const Cures& cures,
                           const OnProgress& progress, const Journal& journal) {
             return self.write(context, output, samples, cures, {progress, journal});
           }));
  module.def("sample_tokens", with_context(sample_tokens));
  module.def("weight_formats", weight_formats, nb::rv_policy::reference);
  module.def("run_layerwise", with_context(run_graph_layerwise));
  module.def("layer_errors",
             with_context([](const Context& context, LoadedModel& floats, LoadedModel& quantized,
                             Batches samples, const std::vector<std::string>& outputs,
                             const std::optional<std::vector<size_t>>& traced) {
               return measure_layers(context, std::exchange(floats.graph, {}),
                                     std::exchange(quantized.graph, {}), samples, outputs, traced);
             }),
             "floats"_a, "quantized"_a, "samples"_a, "outputs"_a, "traced"_a.none());
  module.def("compare_along", compare_along);
  module.def("kl_divergences", with_context(kl_divergences));
}

}  // namespace samebits
