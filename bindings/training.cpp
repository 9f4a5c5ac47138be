// The training operators' passes, and the export of trained layers.
#include "bindings.h"
#include "samebits/onnx/trained_layer.h"
#include "samebits/train/convolution.h"
#include "samebits/train/dot.h"
#include "samebits/train/noise.h"

namespace samebits {

namespace {

using namespace nb::literals;
using Sizes = std::vector<int64_t>;
using MaybeTensor = std::optional<Tensor>;
// Values, scale, zero point and mask.
using Saved = std::tuple<Tensor, MaybeTensor, MaybeTensor, MaybeTensor>;
using Forward = std::tuple<Tensor, std::optional<Saved>, std::optional<Saved>>;

Side side_of(int number) { return number == 0 ? Side::kLhs : Side::kRhs; }

// Each axis lists the members of WindowAxis in order.
void make_geometry(ConvGeometry* self, int64_t samples, const std::vector<Sizes>& axes,
                   int64_t channels, int64_t outputs, int64_t groups) {
  if (axes.size() > kMaxWindowRank) {
    throw ValueError("a convolution has at most ", kMaxWindowRank, " spatial axes");
  }
  Window window{.samples = samples};
  std::transform(
      axes.begin(), axes.end(), window.axes.end() - std::ssize(axes), [](const Sizes& n) {
        return WindowAxis{n.at(0), n.at(1), n.at(2), n.at(3), n.at(4), n.at(5), n.at(6), n.at(7)};
      });
  new (self) ConvGeometry{window, static_cast<int>(axes.size()), channels, outputs, groups};
}

// `saved` is the other side's operand, with this side's mask.
void make_backward(BackwardPass* self, const Rule& rule, int side, const Sizes& shape,
                   const Tensor& output_gradient, const Saved& saved,
                   const std::optional<std::vector<int32_t>>& key) {
  const auto& [values, scale, zero_point, mask] = saved;
  const Format* format = side_of(side) == Side::kLhs ? rule.weight_format : rule.act_format;
  new (self) BackwardPass{rule,
                          side_of(side),
                          Shape(shape),
                          mask.value_or(Tensor()),
                          output_gradient,
                          format != nullptr && scale && zero_point
                              ? byte_codes(*format, values, *scale, *zero_point)
                              : QTensor::of_floats(values),
                          key ? std::optional(noise_key(*key, side)) : std::nullopt};
}

// Scales and zero points are [rows, tiles], also where a row is one tile.
std::optional<Saved> saved_of(const Operand& operand) {
  const QTensor& q = operand.values;
  if (q.format().is_plain()) {
    return std::nullopt;
  }
  const Shape groups = q.scale().rank() == 2 ? q.scale().shape() : Shape{q.shape()[0], 1};
  return Saved{q.codes(), q.scale().reshaped(groups), q.zero_point().reshaped(groups),
               operand.mask ? MaybeTensor(operand.mask) : std::nullopt};
}

Forward results_of(const ForwardPass& pass) {
  return {pass.output, saved_of(pass.lhs), saved_of(pass.rhs)};
}

Forward forward_dot(const Context& context, const Tensor& lhs, const Tensor& rhs,
                    const Sizes& groups, const Rule& rule, const MaybeTensor& act_range) {
  return results_of(dot_forward(context, lhs, rhs, groups, rule, act_range.value_or(Tensor())));
}

Forward forward_conv(const Context& context, const Tensor& lhs, const Tensor& rhs,
                     const ConvGeometry& geometry, const Rule& rule, const MaybeTensor& act_range) {
  return results_of(conv_forward(context, lhs, rhs, geometry, rule, act_range.value_or(Tensor())));
}

Tensor backward_dot(const Context& context, const BackwardPass& pass, const Sizes& groups) {
  return dot_backward(context, pass, groups);
}

OperandRule forward_rule(const Rule& rule, int side, const MaybeTensor& act_range) {
  return OperandRule::of_forward(rule, side_of(side), act_range.value_or(Tensor()));
}

void make_layer(const Context& context, TrainedLayer* self, const std::string& name,
                const Rule& rule, const Tensor& weight, const MaybeTensor& bias,
                const MaybeTensor& act_range,
                const std::optional<std::map<std::string, Attribute>>& conv) {
  new (self) TrainedLayer(
      context, name, rule, weight, bias.value_or(Tensor()), act_range.value_or(Tensor()),
      conv ? std::optional(Attributes(conv->begin(), conv->end())) : std::nullopt);
}

void export_layers(const std::filesystem::path& traced, const std::vector<TrainedLayer>& layers,
                   const std::filesystem::path& path) {
  export_trained(traced, layers, path);
}

}  // namespace

void bind_training(nb::module_& module) {
  nb::class_<OperandRule>(module, "OperandRule")
      .def_ro("format", &OperandRule::format)
      .def_ro("method", &OperandRule::method)
      .def_ro("tile_size", &OperandRule::tile_size)
      .def_ro("channelwise", &OperandRule::channelwise)
      .def_ro("keeps_mask", &OperandRule::keeps_mask)
      .def_prop_ro("is_symmetric", &OperandRule::is_symmetric)
      .def_prop_ro("is_constant", &OperandRule::is_constant);
  module.def("forward_rule", forward_rule, "rule"_a, "side"_a, "act_range"_a = nb::none());
  module.def("backward_rules", [](const Rule& rule, int side) {
    return std::pair(OperandRule::of_gradient(rule, side_of(side)),
                     OperandRule::of_requantized(rule, side_of(side)));
  });
  nb::class_<ConvGeometry>(module, "ConvGeometry").def("__init__", make_geometry);
  nb::class_<BackwardPass>(module, "BackwardPass").def("__init__", make_backward);
  module.def("dot_forward", with_context(forward_dot));
  module.def("dot_backward", with_context(backward_dot));
  module.def("conv_forward", with_context(forward_conv));
  module.def("conv_backward", with_context(conv_backward));
  module.def("batch_range", with_context(batch_range));
  module.def("moved_range", moved_range);
  nb::class_<TrainedLayer>(module, "TrainedLayer").def("__init__", with_context(make_layer));
  module.def("export_trained", export_layers, Released());
}

}  // namespace samebits
