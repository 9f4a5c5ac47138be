// The fused operators of a language model, as model-local functions. functions.h has the rules.
#include "samebits/onnx/functions.h"

namespace samebits::onnx {

Function make_rms_norm() {
  Function function = make_function("RmsNorm", {"x", "gain"}, {"y"});
  function.defaults = {{"epsilon", 1e-5F}};
  function.nodes = {
      from_attribute("epsilon", "value_float"),
      constant("last_axis", Tensor::of(Ints{-1})),
      {"Mul", {"x", "x"}, {"squares"}},
      {"ReduceMean", {"squares", "last_axis"}, {"mean_square"}},
      {"Add", {"mean_square", "epsilon"}, {"raised"}},
      {"Sqrt", {"raised"}, {"root"}},
      {"Reciprocal", {"root"}, {"inverse"}},
      {"Mul", {"x", "inverse"}, {"normalized"}},
      {"Mul", {"normalized", "gain"}, {"y"}},
  };
  return function;
}

Function make_rotary() {
  Function function = make_function("Rotary", {"x", "cosines", "sines"}, {"y"});
  function.nodes = {
      {"Split", {"x"}, {"first", "second"}, {{"axis", int64_t{-1}}, {"num_outputs", int64_t{2}}}},
      {"Neg", {"second"}, {"negated"}},
      {"Concat", {"negated", "first"}, {"turned"}, {{"axis", int64_t{-1}}}},
      {"Mul", {"x", "cosines"}, {"straight_part"}},
      {"Mul", {"turned", "sines"}, {"turned_part"}},
      {"Add", {"straight_part", "turned_part"}, {"y"}},
  };
  return function;
}

Function make_is_long_context() {
  return make_function("IsLongContext", {"positions", "limit"}, {"y"},
                       {
                           constant("last_axis", Tensor::of(Ints{-1})),
                           {"ReduceMax", {"positions", "last_axis"}, {"last_position"}},
                           {"GreaterOrEqual", {"last_position", "limit"}, {"is_long"}},
                           {"Shape", {"positions"}, {"shape"}},
                           {"Expand", {"is_long", "shape"}, {"y"}},
                       });
}

}  // namespace samebits::onnx
