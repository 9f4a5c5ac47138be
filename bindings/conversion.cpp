// Converted layers: making, running and exporting them. Python holds each as its bytes.
#include <nanobind/stl/shared_ptr.h>

#include "bindings.h"
#include "samebits/convert/layer_writer.h"
#include "samebits/convert/make_layers.h"
#include "samebits/convert/packed_layer.h"
#include "samebits/onnx/onnx.h"

namespace samebits {

namespace {

using namespace nb::literals;
using OptionalTensor = std::optional<Tensor>;

std::vector<Tensor> each_as_bytes(const std::vector<StoredLayer>& layers) {
  std::vector<Tensor> all(layers.size());
  std::ranges::transform(layers, all.begin(), layer_to_bytes);
  return all;
}

void make_float_layer(FloatLayer* self, const std::string& origin, const Rule& rule,
                      const Tensor& weight, const OptionalTensor& act_range, bool has_bias,
                      bool is_table) {
  new (self) FloatLayer{origin, rule, weight, act_range.value_or(Tensor()), has_bias, is_table};
}

std::vector<Tensor> cure(const Context& context, const std::vector<FloatLayer>& layers,
                         const OptionalTensor& inputs, const OptionalTensor& input_errors,
                         const OptionalTensor& residual_errors, const Cures& cures) {
  return each_as_bytes(cure_layers(context, layers,
                                   {inputs.value_or(Tensor()), input_errors.value_or(Tensor()),
                                    residual_errors.value_or(Tensor())},
                                   cures));
}

void make_use(LayerUse* self, const std::string& name, const StoredLayer& layer,
              const OptionalTensor& bias, const std::map<std::string, Attribute>& conv,
              bool is_lookup) {
  const LayerUse use{
      name, layer, bias ? bias->clone() : Tensor(), {conv.begin(), conv.end()}, is_lookup};
  use.check();
  new (self) LayerUse(use);
}

void bind_stored_layers(nb::module_& module) {
  nb::class_<FloatLayer>(module, "FloatLayer").def("__init__", make_float_layer);
  module.def("freeze_layers",
             with_context([](const Context& context, const FloatLayer& layer, int64_t matrices) {
               return each_as_bytes(freeze_layers(context, layer, matrices));
             }));
  module.def("cure_layers", with_context(cure));
  module.def("adopt_layer", [](const std::string& origin, const Rule& rule, const QTensor& weight) {
    return layer_to_bytes(adopt_layer(origin, rule, weight));
  });
  nb::class_<StoredLayer>(module, "StoredLayer")
      .def(nb::new_([](const Tensor& bytes) { return layer_from_bytes(bytes); }), Released())
      .def_prop_ro("origin", [](const StoredLayer& layer) { return text(layer.origin); })
      .def_prop_ro("shape",
                   [](StoredLayer& own) { return Ints(own.shape.begin(), own.shape.end()); })
      .def("weight", with_context(float_weight))
      .def("offsets", with_context(float_offsets))
      .def("input_gradient",
           with_context([](const Context& context, const StoredLayer& layer, const Tensor& given) {
             return input_gradient(context, layer, given);
           }))
      .def("rescaled", with_context([](const Context& context, const StoredLayer& layer,
                                       const Tensor& inputs, const OptionalTensor& outputs) {
             return layer_to_bytes(rescaled(context, layer, inputs, outputs.value_or(Tensor())));
           }));
}

void bind_packed_layers(nb::module_& module) {
  using Self = const PackedLayer&;
  nb::class_<PackedLayer>(module, "PackedLayer")
      .def_static("open", with_context(PackedLayer::open))
      .def("linear", with_context([](const Context& context, Self self, const Tensor& x,
                                     const OptionalTensor& bias) {
             return self.linear(context, x, bias.value_or(Tensor()));
           }))
      .def("look_up", with_context([](const Context& context, Self self, const Tensor& ids) {
             return self.look_up(context, ids);
           }))
      .def("convolve",
           with_context([](const Context& context, Self self, const Tensor& x, const Ints& steps) {
             return self.convolve(context, x, steps);
           }));
}

}  // namespace

void bind_conversion(nb::module_& module) {
  bind_stored_layers(module);
  bind_packed_layers(module);
  nb::class_<LayerUse>(module, "LayerUse").def("__init__", make_use);
  nb::class_<LayerWriter>(module, "LayerWriter")
      .def(nb::init<>())
      .def("emit", with_context([](const Context& context, LayerWriter& self, LoadedModel& model,
                                   const LayerUse& use, ValueId x) {
             GraphBuilder graph(model.graph);
             return self.emit(context, graph, use, x);
           }));
  module.def("export_traced",
             with_context([](const Context& context, const std::filesystem::path& traced,
                             const std::vector<LayerUse>& uses, const std::filesystem::path& path) {
               export_traced(context, traced, uses, path);
             }));
}

}  // namespace samebits
