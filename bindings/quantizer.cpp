// The quantizer, and the measurements of what it loses.
#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "samebits/onnx/onnx.h"
#include "samebits/quantize/layer_errors.h"
#include "samebits/quantize/quantize_model.h"
#include "samebits/runtime/layerwise.h"

namespace samebits {

namespace {

namespace fs = std::filesystem;
// The members of LayerChoice, with names for the activations and the methods.
using Choice = std::tuple<int, std::string, int64_t, std::string, std::string, bool>;

constexpr std::array<std::string_view, 3> kActivationNames{"float", "dynamic", "static"};

Activations activations_named(std::string_view name) {
  const auto* found = std::find(kActivationNames.begin(), kActivationNames.end(), name);
  if (found == kActivationNames.end()) {
    throw ValueError("activations is '", name, "'; it must be one of ", join(kActivationNames));
  }
  return static_cast<Activations>(found - kActivationNames.begin());
}

nb::tuple describe(const Layer& layer) {
  return nb::make_tuple(text(layer.name), layer.op,
                        std::vector(layer.shape.begin(), layer.shape.end()), layer.refusal);
}

nb::list describe_layers(const ModelQuantizer& quantizer) {
  nb::list described;
  for (const Layer& layer : quantizer.layers()) {
    described.append(describe(layer));
  }
  return described;
}

std::vector<Choice> default_choices(const ModelQuantizer& quantizer, int bits,
                                    std::string_view activations) {
  std::vector<Choice> choices;
  for (const Layer& layer : quantizer.layers()) {
    const LayerChoice choice = default_choice(layer, bits, activations_named(activations));
    choices.emplace_back(choice.weight_bits,
                         kActivationNames[static_cast<size_t>(choice.activations)],
                         choice.tile_size, choice.weight_method.text(),
                         choice.activation_method.text(), choice.is_signed);
  }
  return choices;
}

void choose(ModelQuantizer& quantizer, const std::vector<Choice>& given) {
  std::vector<LayerChoice> choices;
  choices.reserve(given.size());
  for (const auto& [bits, activations, tile_size, weight_method, activation_method, is_signed] :
       given) {
    choices.push_back({bits, activations_named(activations), tile_size,
                       CalibrationMethod(weight_method), CalibrationMethod(activation_method),
                       is_signed});
  }
  compute([&](const Context& context) { quantizer.choose(context, choices); });
}

nb::tuple write(ModelQuantizer& quantizer, const fs::path& output,
                const std::vector<Feeds>& samples,
                const std::tuple<bool, bool, bool, bool>& cures) {
  const QuantizeReport report = compute([&](const Context& context) {
    return quantizer.write(
        context, output, samples,
        {std::get<0>(cures), std::get<1>(cures), std::get<2>(cures), std::get<3>(cures)});
  });
  return nb::make_tuple(report.input_bytes, report.output_bytes, report.cures);
}

// By output, then by batch.
std::vector<std::vector<Tensor>> run_graph_layerwise(LoadedModel& model,
                                                     const std::vector<std::string>& names,
                                                     const std::vector<Feeds>& batches) {
  return compute([&](const Context& context) {
    Graph graph = std::exchange(model.graph, {});
    std::vector<Port> ports;
    for (const std::string& name : names) {
      const auto port = std::find_if(graph.outputs.begin(), graph.outputs.end(),
                                     [&](const Port& output) { return output.name == name; });
      if (port == graph.outputs.end()) {
        throw ValueError("the model has no output '", name, "'");
      }
      ports.push_back(*port);
    }
    graph.outputs = ports;
    std::vector<std::vector<Tensor>> results(names.size());
    run_layerwise(context, std::move(graph), batches,
                  [&](size_t output, std::span<const Tensor> tensors) {
                    for (const Tensor& tensor : tensors) {
                      results[output].push_back(tensor.clone());
                    }
                  });
    return results;
  });
}

nb::list layer_errors(LoadedModel& floats, LoadedModel& quantized,
                      const std::vector<Feeds>& samples, const std::vector<std::string>& outputs) {
  nb::list described;
  for (const LayerError& error : compute([&](const Context& context) {
         return measure_layers(context, std::exchange(floats.graph, {}),
                               std::exchange(quantized.graph, {}), samples, outputs);
       })) {
    described.append(nb::make_tuple(describe(error.layer), error.weights, error.activations,
                                    error.bytes, error.own.signal, error.own.noise, error.effect,
                                    error.input_outlier, error.outlier_channel,
                                    error.weight_outlier, error.uses));
  }
  return described;
}

// Rows of signal, noise and cosine.
Tensor compare_along(const Tensor& expected, const Tensor& actual, int axis) {
  const nb::gil_scoped_release released;
  const std::vector<Difference> differences = differences_along(expected, actual, axis);
  Tensor table(DType::kFloat64, {std::ssize(differences), 3});
  auto* next = table.data<double>();
  for (const Difference& difference : differences) {
    for (const double value : {difference.signal, difference.noise, difference.cosine()}) {
      *next++ = value;
    }
  }
  return table;
}

}  // namespace

void bind_quantizer(nb::module_& module) {
  nb::class_<ModelQuantizer>(module, "ModelQuantizer")
      .def("__init__",
           [](ModelQuantizer* self, LoadedModel& source, const std::string& name) {
             compute([&](const Context& context) {
               new (self) ModelQuantizer(context, std::exchange(source, {}), name);
             });
           })
      .def("layers", describe_layers)
      .def("default_choices", default_choices)
      .def("choose", choose)
      .def("needs_ranges", &ModelQuantizer::needs_ranges)
      .def("observe", &ModelQuantizer::observe, nb::call_guard<nb::gil_scoped_release>())
      .def("write", write);
  module.def("run_layerwise", run_graph_layerwise);
  module.def("layer_errors", layer_errors);
  module.def("compare_along", compare_along);
}

}  // namespace samebits
