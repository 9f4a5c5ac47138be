// Quantized tensors.
#include "bindings.h"
#include "samebits/calib/calibrate.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/pooling.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/rearrange.h"

namespace samebits {

namespace {

using Optional = std::optional<int64_t>;

void make_quantization(Quantization* self, std::string_view dtype, const Ints& shape, Optional axis,
                       Optional tile_size, const Tensor& scale, const Tensor& zero_point,
                       const std::string& prefix) {
  ThreadPool alone(1);
  const Tensor zeros =
      is_floating(zero_point.dtype()) ? cast(alone, zero_point, DType::kFloat32) : zero_point;
  new (self) Quantization(integer_format(dtype), Grouping(Shape(shape), {axis, tile_size}),
                          cast(alone, scale, DType::kFloat32), zeros, prefix);
}

// The reverse of int_repr(), scale() and zero_point(), for any format.
QTensor from_parts(const Context& context, std::string_view dtype, Optional axis,
                   Optional tile_size, float tensor_scale, const Tensor& codes, const Tensor& scale,
                   const Tensor& zero_point) {
  const Format& format = quantized_format(dtype);
  Tensor stored = as_float32(context, scale, "scale");
  if (const CodeTable* table = format.scale_table) {
    const Tensor values = std::exchange(stored, Tensor(DType::kUInt8, scale.shape()));
    std::transform(values.data<float>(), values.data<float>() + values.count(),
                   stored.data<uint8_t>(),
                   [&](float x) { return table->nearest(x / tensor_scale); });
  }
  const Grouping grouping(codes.shape(), {axis, tile_size});
  return from_codes(context, codes, {format, grouping, stored, zero_point, "", tensor_scale});
}

QTensor calibrate_and_quantize(const Context& context, const Tensor& x, std::string_view dtype,
                               Optional axis, Optional tile_size, std::string_view calibration) {
  return quantize(context, x, quantized_format(dtype), {axis, tile_size}, calibration);
}

}  // namespace

void bind_tensors(nb::module_& module) {
  nb::class_<Quantization>(module, "Quantization")
      .def("__init__", make_quantization)
      .def_prop_ro("dtype", [](const Quantization& q) { return q.format().name; })
      .def_prop_ro("shape",
                   [](Quantization& q) { return Ints(q.shape().begin(), q.shape().end()); })
      .def_prop_ro("axis", [](const Quantization& q) { return q.grouping().granularity().axis; })
      .def_prop_ro("tile_size",
                   [](const Quantization& q) { return q.grouping().granularity().tile_size; })
      .def_prop_ro("tensor_scale", &Quantization::tensor_scale)
      .def("scale", [](const Quantization& q) { return q.float_scales().clone(); })
      .def("zero_point", [](const Quantization& q) {
        return q.zero_point() ? q.zero_point().clone()
                              : Tensor::zeros(DType::kInt32, q.scale().shape());
      });

  nb::class_<QTensor, Quantization>(module, "QTensor")
      .def("take",
           [](const QTensor& q, int64_t axis, const Tensor& indices) {
             return take(q, axis,
                         std::span(indices.data<int64_t>(), indices.bytes() / sizeof(int64_t)));
           })
      .def("rows", &QTensor::rows)
      .def("reshape", [](const QTensor& q, const Ints& shape) { return reshape(q, Shape(shape)); })
      .def("transpose",
           with_context([](const Context& context, const QTensor& q, const Ints& order) {
             return transpose(context, q, Shape(order));
           }))
      .def_prop_ro("code_bytes", [](const QTensor& q) { return q.storage().count(); })
      .def_prop_ro("stored_bytes", &QTensor::stored_bytes)
      .def("storage", [](const QTensor& q) { return q.storage().clone(); })
      .def("int_repr",
           [](const QTensor& q) { return q.format().is_packed() ? q.codes() : q.codes().clone(); })
      .def("dequantize", with_context(dequantize));

  module.def("quantize",
             with_context(
                 nb::overload_cast<const Context&, const Tensor&, const Quantization&>(quantize)));
  module.def("from_storage", [](const Tensor& storage, const Quantization& quantization) {
    return QTensor(quantization, storage.clone());
  });
  module.def("from_parts", with_context(from_parts));
  module.def("from_floats", QTensor::of_floats);
  module.def("from_codes", with_context(from_codes));
  module.def("calibrate_and_quantize", with_context(calibrate_and_quantize));
  module.def("to_numpy", [](const Tensor& x) { return x.clone(); });
  module.def("normalize_rows", with_context(normalize_rows));
}

}  // namespace samebits
