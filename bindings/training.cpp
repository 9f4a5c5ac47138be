// The training operators' passes.
#include "bindings.h"
#include "samebits/train/canonical.h"

namespace samebits {

namespace {

using namespace nb::literals;
using MaybeTensor = std::optional<Tensor>;
// Values, scale, zero point and mask.
using Saved = std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor>;

Side side_of(int number) { return number == 0 ? Side::kLhs : Side::kRhs; }

void make_product(CanonicalProduct* self, const Rule& rule, const Ints& geometry, const Ints& lhs,
                  const Ints& rhs) {
  new (self) CanonicalProduct{rule, geometry, Shape(lhs), Shape(rhs)};
}

// Scales and zero points are [rows, tiles], also where a row is one tile.
Saved saved_of(const Operand& operand) {
  const QTensor& q = operand.values;
  if (q.format().is_plain()) {
    return {};
  }
  const Shape groups = q.scale().rank() == 2 ? q.scale().shape() : Shape{q.shape()[0], 1};
  const Tensor codes(DType::kInt8, q.shape(), q.storage().data(), q.storage().owner());
  return {codes, q.scale().reshaped(groups), q.zero_point().reshaped(groups),
          operand.mask ? MaybeTensor(operand.mask) : std::nullopt};
}

std::tuple<Tensor, Saved, Saved> run_forward(const Context& context,
                                             const CanonicalProduct& product, const Tensor& lhs,
                                             const Tensor& rhs, const MaybeTensor& sizes,
                                             const MaybeTensor& act_range) {
  const ForwardPass pass =
      product.forward(context, lhs, rhs, sizes.value_or(Tensor()), act_range.value_or(Tensor()));
  return {pass.output, saved_of(pass.lhs), saved_of(pass.rhs)};
}

Tensor run_backward(const Context& context, const CanonicalProduct& product, int side,
                    const Tensor& gradient, const Saved& saved, const MaybeTensor& sizes,
                    const MaybeTensor& key) {
  const auto parts = [](const auto&... part) { return SavedOperand{part.value_or(Tensor())...}; };
  return product.backward(context, side_of(side), gradient, std::apply(parts, saved),
                          sizes.value_or(Tensor()), key.value_or(Tensor()));
}

OperandRule forward_rule(const Rule& rule, int side, const MaybeTensor& act_range) {
  return OperandRule::of_forward(rule, side_of(side), act_range.value_or(Tensor()));
}

}  // namespace

void bind_training(nb::module_& module) {
  nb::class_<OperandRule>(module, "OperandRule")
      .def_ro("format", &OperandRule::format)
      .def_ro("method", &OperandRule::method)
      .def_ro("tile_size", &OperandRule::tile_size)
      .def_ro("channelwise", &OperandRule::channelwise)
      .def_ro("keeps_mask", &OperandRule::keeps_mask)
      .def_ro("is_weight", &OperandRule::is_weight)
      .def_prop_ro("is_symmetric", &OperandRule::is_symmetric)
      .def_prop_ro("is_constant", &OperandRule::is_constant);
  module.def("forward_rule", forward_rule, "rule"_a, "side"_a, "act_range"_a = nb::none());
  module.def("backward_rules", [](const Rule& rule, int side) {
    return std::pair(OperandRule::of_gradient(rule, side_of(side)),
                     OperandRule::of_requantized(rule, side_of(side)));
  });
  module.def("plain_rotation", [](int64_t size) {
    const Rotation rotation = Rotation::plain(size);
    return std::pair(Tensor::of(rotation.gain), Tensor::of(rotation.signs));
  });
  nb::class_<CanonicalProduct>(module, "CanonicalProduct")
      .def("__init__", make_product)
      .def("forward", with_context(run_forward))
      .def("backward", with_context(run_backward));
  module.def("batch_range", with_context(batch_range));
  module.def("moved_range", moved_range);
}

}  // namespace samebits
