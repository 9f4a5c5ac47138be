// Formats, and the rules that name them.
#include "bindings.h"
#include "samebits/calib/rule.h"

namespace samebits {

void bind_rules(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Format>(module, "Format")
      .def_ro("name", &Format::name)
      .def_ro("alias", &Format::alias)
      .def_ro("bits", &Format::bits)
      .def_prop_ro("is_trellis", &Format::is_trellis)
      .def_prop_ro("is_trainable",
                   [](const Format& format) {
                     return format.is_integer() ||
                            (format.bits == 8 && format.scale_table == nullptr);
                   })
      .def_ro("group_size", &Format::group_size)
      .def_prop_ro("is_integer", &Format::is_integer)
      .def_prop_ro("largest", [](const Format& format) {
        return format.table != nullptr ? format.table->largest : static_cast<float>(format.highest);
      });
  // A rule's formats are those of at most 8 bits.
  module.def(
      "rule_format",
      [](std::string_view name, std::string_view argument) {
        return &format_named(name, argument, [](const Format& format) { return format.bits <= 8; });
      },
      nb::rv_policy::reference);
  nb::class_<CalibrationMethod>(module, "CalibrationMethod")
      .def(nb::init<std::string_view, const std::string&>(), "text"_a, "argument"_a = "calibration")
      .def_prop_ro("text", &CalibrationMethod::text)
      .def_prop_ro("name", &CalibrationMethod::name)
      .def_prop_ro("numbers", &CalibrationMethod::numbers)
      .def_prop_ro("factor", &CalibrationMethod::factor);
  nb::class_<Rule>(module, "Rule")
      .def(nb::init<>())
      .def_rw("weight_qtype", &Rule::weight_format, nb::for_setter("format"_a.none()))
      .def_rw("act_qtype", &Rule::act_format, nb::for_setter("format"_a.none()))
      .def_rw("tile_size", &Rule::tile_size)
      .def_rw("act_static_scale", &Rule::act_static_scale)
      .def_rw("weight_calibration_method", &Rule::weight_method)
      .def_rw("act_calibration_method", &Rule::act_method)
      .def_rw("bwd_qtype", &Rule::bwd_format, nb::for_setter("format"_a.none()))
      .def_rw("bwd_calibration_method", &Rule::bwd_method)
      .def_rw("bwd_weight_grad_tile_size", &Rule::bwd_weight_grad_tile_size)
      .def_rw("bwd_stochastic_rounding", &Rule::bwd_stochastic_rounding)
      .def_rw("disable_channelwise_axes", &Rule::disable_channelwise_axes)
      .def_rw("clip_gradients", &Rule::clip_gradients)
      .def_rw("rotate", &Rule::rotate, nb::for_setter("rotate"_a.none()));
}

}  // namespace samebits
