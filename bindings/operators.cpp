// The eager operators.
#include "bindings.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/matmul/linear.h"
#include "samebits/runtime/eager.h"

namespace samebits {

namespace {

using namespace nb::literals;
using Setting = std::variant<int64_t, double, std::string, Ints>;

Linear from_float(const Context& context, const Tensor& weight, const std::optional<Tensor>& bias,
                  bool is_bfloat16) {
  const DType dtype = is_bfloat16 ? DType::kBFloat16 : weight.dtype();
  return Linear::from_float(context, cast(context.pool, weight, dtype), bias.value_or(Tensor()));
}

Linear from_quantized(const Context& context, const QTensor& weight,
                      const std::optional<Tensor>& bias) {
  return Linear::from_quantized(context, weight, bias.value_or(Tensor()));
}

template <typename... Arguments>
auto call_linear() {
  return with_context([](const Context& context, const Linear& layer, const Arguments&... given) {
    return layer(context.pool, given...);
  });
}

void bind_linear(nb::module_& module) {
  nb::class_<Linear>(module, "Linear")
      .def_static("from_float", with_context(from_float), "weight"_a, "bias"_a.none(),
                  "is_bfloat16"_a)
      .def_static("from_quantized", with_context(from_quantized), "weight"_a, "bias"_a.none())
      .def_prop_ro("in_features", &Linear::depth)
      .def_prop_ro("out_features", &Linear::columns)
      .def_prop_ro("weight_bytes", [](const Linear& layer) { return layer.weight().bytes(); })
      .def("__call__", call_linear<Tensor>())
      .def("codes_to_floats", call_linear<QTensor>())
      .def("codes_to_codes", call_linear<QTensor, Quantization>());
}

EagerOperand call_operator(const Context& context, const std::string& op,
                           const std::vector<std::optional<EagerOperand>>& given,
                           const std::map<std::string, Setting>& settings,
                           const std::optional<Quantization>& output) {
  std::vector<EagerOperand> operands;
  for (const auto& operand : given) {
    operands.push_back(operand.value_or(Tensor()));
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
  return run_eagerly(context, op, operands, attributes, output);
}

}  // namespace

void bind_operators(nb::module_& module) {
  bind_linear(module);
  module.def("run_eagerly", with_context(call_operator), "op"_a, "operands"_a, "attributes"_a,
             "output"_a.none());
}

}  // namespace samebits
