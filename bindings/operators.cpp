// The eager operators.
#include "bindings.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/matmul/linear.h"
#include "samebits/runtime/eager.h"

namespace samebits {

namespace {

Linear float_linear(const Context& context, const Tensor& weight, const std::optional<Tensor>& bias,
                    bool is_bfloat16) {
  const DType dtype = is_bfloat16 ? DType::kBFloat16 : weight.dtype();
  return Linear::from_float(context, cast(context.pool, weight, dtype), bias.value_or(Tensor()));
}

Linear quantized_linear(const Context& context, const QTensor& weight,
                        const std::optional<Tensor>& bias) {
  return Linear::from_quantized(context, weight, bias.value_or(Tensor()));
}

template <typename... Arguments>
auto call_linear(const Context& context, const Linear& layer, const Arguments&... arguments) {
  return layer(context.pool, arguments...);
}

EagerOperand call_operator(const Context& context, const std::string& op,
                           const std::vector<std::optional<EagerOperand>>& given,
                           const std::map<std::string, Attribute>& attributes,
                           const std::optional<Quantization>& output) {
  std::vector<EagerOperand> operands;
  for (const std::optional<EagerOperand>& operand : given) {
    operands.push_back(operand.value_or(Tensor()));
  }
  return run_eagerly(context, op, operands, {attributes.begin(), attributes.end()}, output);
}

}  // namespace

void bind_operators(nb::module_& module) {
  const auto on_floats = &call_linear<Tensor>;
  const auto on_codes = &call_linear<QTensor>;
  const auto to_codes = &call_linear<QTensor, Quantization>;
  nb::class_<Linear>(module, "Linear")
      .def_static("from_float", with_context(float_linear))
      .def_static("from_quantized", with_context(quantized_linear))
      .def_prop_ro("in_features", &Linear::depth)
      .def_prop_ro("out_features", &Linear::columns)
      .def_prop_ro("weight_bytes", [](const Linear& layer) { return layer.weight().bytes(); })
      .def("__call__", with_context(on_floats))
      .def("codes_to_floats", with_context(on_codes))
      .def("codes_to_codes", with_context(to_codes));
  module.def("run_eagerly", with_context(call_operator));
}

}  // namespace samebits
