// The eager operators.
#include <nanobind/stl/variant.h>

#include "bindings.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/matmul/linear.h"
#include "samebits/runtime/eager.h"

namespace samebits {

namespace {

using namespace nb::literals;
using Setting = std::variant<int64_t, double, std::string, Ints>;

void bind_linear(nb::module_& module) {
  nb::class_<Linear>(module, "Linear")
      .def_static(
          "from_float",
          [](const Tensor& weight, const std::optional<Tensor>& bias, bool is_bfloat16) {
            return compute([&](const Context& context) {
              const DType dtype = is_bfloat16 ? DType::kBFloat16 : weight.dtype();
              return Linear::from_float(context, cast(context.pool, weight, dtype),
                                        bias.value_or(Tensor()));
            });
          },
          "weight"_a, "bias"_a.none(), "is_bfloat16"_a)
      .def_static(
          "from_quantized",
          [](const QTensor& weight, const std::optional<Tensor>& bias) {
            return compute([&](const Context& context) {
              return Linear::from_quantized(context, weight, bias.value_or(Tensor()));
            });
          },
          "weight"_a, "bias"_a.none())
      .def_prop_ro("in_features", &Linear::depth)
      .def_prop_ro("out_features", &Linear::columns)
      .def_prop_ro("weight_bytes", [](const Linear& layer) { return layer.weight().bytes(); })
      .def("__call__",
           [](const Linear& layer, const Tensor& x) {
             return compute([&](const Context& context) { return layer(context.pool, x); });
           })
      .def("codes_to_floats",
           [](const Linear& layer, const QTensor& x) {
             return compute([&](const Context& context) { return layer(context.pool, x); });
           })
      .def("codes_to_codes", [](const Linear& layer, const QTensor& x, const Quantization& output) {
        return compute([&](const Context& context) { return layer(context.pool, x, output); });
      });
}

EagerOperand operand_from(nb::handle object) {
  if (nb::isinstance<QTensor>(object)) {
    return nb::cast<const QTensor&>(object);
  }
  return object.is_none() ? Tensor() : nb::cast<Tensor>(object);
}

EagerOperand call_operator(const std::string& op, const nb::list& objects,
                           const std::map<std::string, Setting>& settings,
                           const Quantization* output) {
  std::vector<EagerOperand> operands;
  for (const nb::handle object : objects) {
    operands.push_back(operand_from(object));
  }
  Attributes attributes;
  for (const auto& [name, setting] : settings) {
    Attribute& attribute = attributes[name];
    std::visit(
        [&]<typename T>(const T& value) {
          attribute = static_cast<std::conditional_t<std::is_same_v<T, double>, float, T>>(value);
        },
        setting);
  }
  return compute([&](const Context& context) {
    return run_eagerly(context, op, operands, attributes,
                       output != nullptr ? std::optional(*output) : std::nullopt);
  });
}

}  // namespace

void bind_operators(nb::module_& module) {
  bind_linear(module);
  module.def("run_eagerly", call_operator, "op"_a, "operands"_a, "attributes"_a, "output"_a.none());
}

}  // namespace samebits
