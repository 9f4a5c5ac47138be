// Formats, and the rules that name them.
#include "bindings.h"
#include "samebits/calib/rule.h"
#include "samebits/formats/blocks.h"
#include "samebits/formats/trellis.h"

namespace samebits {

namespace {

// What each code stands for before it is scaled: for a trellis at even parity, and for integers
// nothing.
std::vector<float> values_of(const Format& format) {
  if (format.table != nullptr) {
    return {format.table->values.begin(), format.table->values.end()};
  }
  return format.is_trellis() ? std::vector<float>(format.levels->of_code,
                                                  format.levels->of_code + format.highest + 1)
                             : std::vector<float>();
}

}  // namespace

void bind_rules(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Format>(module, "Format")
      .def_ro("name", &Format::name)
      .def_ro("alias", &Format::alias)
      .def_ro("bits", &Format::bits)
      .def_prop_ro("is_trellis", &Format::is_trellis)
      .def_prop_ro("has_blocks", [](const Format& own) { return own.scale_table != nullptr; })
      .def_prop_ro("gguf_block",
                   [](const Format& own) { return own.blocks != nullptr ? own.blocks->size() : 0; })
      .def_ro("has_tensor_scale", &Format::has_tensor_scale)
      .def_ro("lowest", &Format::lowest)
      .def_ro("highest", &Format::highest)
      .def_prop_ro("values", values_of)
      .def("nearest", [](const Format& own,
                         float x) { return own.table != nullptr ? own.table->nearest(x) : 0; })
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
  module.def(
      "quantized_format", [](std::string_view name) { return &quantized_format(name); },
      nb::rv_policy::reference);
  module.attr("TRELLIS_ROWS") = kTrellisOutputs;
  module.attr("TRELLIS_DISTANCES") =
      std::tuple(trellis_distance(kTrellisTaps[0]), trellis_distance(kTrellisTaps[1]),
                 trellis_distance(kTrellisTaps[2]));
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
      .def_rw("use_original_residuals", &Rule::use_original_residuals)
      .def_prop_ro("is_rotated", is_rotated)
      .def_prop_ro("text", rule_to_text)
      .def_static("from_text", rule_from_text)
      .def_rw("rotate", &Rule::rotate, nb::for_setter("rotate"_a.none()));
}

}  // namespace samebits
