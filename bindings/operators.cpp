// The eager operators.
#include "bindings.h"
#include "samebits/base/recycling.h"
#include "samebits/ops/attention/attention.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/matmul/linear.h"
#include "samebits/ops/quantize.h"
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

// As the Attention node, but no axis of the query, the key or the value is broadcast.
Tensor attend(const Context& context, const Tensor& query, const Tensor& key, const Tensor& value,
              const std::optional<Tensor>& mask, float scale) {
  const RecyclingScope recycling;
  const Shape& q = query.shape();
  const Shape& k = key.shape();
  const auto is_usable = [](const Tensor& x) {
    return x.dtype() == DType::kFloat32 && x.rank() == 4 && x.count() > 0;
  };
  bool fits = is_usable(query) && is_usable(key) && is_usable(value) &&
              (!mask || is_usable(*mask)) && k == Shape{q[0], k[1], k[2], q[3]} &&
              q[2] % k[2] == 0 && value.shape() == Shape{k[0], k[1], k[2], value.shape()[3]};
  for (int axis = 0; fits && mask && axis < 4; ++axis) {
    const int64_t size = mask->shape()[axis];
    fits = size == 1 || size == Shape{q[0], q[2], q[1], k[1]}[axis];
  }
  if (!fits) {
    throw ValueError("the query ", q, ", the key ", k, ", the value ", value.shape(),
                     " and the mask do not fit each other");
  }
  Tensor output(DType::kFloat32, {q[0], q[1], q[2], value.shape()[3]});
  attention(context, {query, key, value, mask.value_or(Tensor()), scale, true, q[2] / k[2]},
            output);
  return output;
}

Tensor gelu_of(const Context& context, const Tensor& x, bool uses_tanh) {
  const RecyclingScope recycling;
  const Tensor input = as_float32(context, x, "x");
  Tensor output(DType::kFloat32, x.shape());
  context.pool.for_ranges(x.count(), 1, [&](int64_t begin, int64_t end) {
    context.kernels.unary(uses_tanh ? Unary::kGeluTanh : Unary::kGelu, input.data<float>() + begin,
                          end - begin, output.data<float>() + begin);
  });
  return output;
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
  module.def("attention", with_context(attend));
  module.def("gelu", with_context(gelu_of));
  module.def("run_eagerly", with_context(call_operator));
}

}  // namespace samebits
