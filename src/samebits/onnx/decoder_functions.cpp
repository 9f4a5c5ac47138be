// The fused operators of a language model, as model-local functions. functions.h has the rules.
#include "samebits/onnx/functions.h"

namespace samebits::onnx {

namespace {

// A constant that holds the caller's attribute of the same name. `kind` is Constant's attribute.
Node from_attribute(const char* name, const char* kind) {
  Node node{"Constant", {}, {name}};
  node.references[kind] = name;
  return node;
}

}  // namespace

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

// The queries of a group are stacked into one product, so no key or value has to be repeated. In a
// Reshape's shape, 0 keeps the size of an axis.
Function make_attention(bool is_capped) {
  const Attributes swap{{"perm", Ints{0, 2, 1, 3}}};
  const Attributes first_axis{{"axis", int64_t{0}}};
  Function function = make_function(is_capped ? "CappedAttention" : "GroupedAttention",
                                    {"query", "key", "value", "mask"}, {"y"});
  function.defaults = {{"scale", 1.0F}, {"group", int64_t{1}}};
  function.nodes = {
      from_attribute("scale", "value_float"),
      from_attribute("group", "value_int"),
      constant("same", Tensor::of(Ints{0})),
      {"Shape", {"query"}, {"tokens"}, {{"start", int64_t{1}}, {"end", int64_t{2}}}},
      {"Shape", {"query"}, {"heads"}, {{"start", int64_t{2}}, {"end", int64_t{3}}}},
      {"Div", {"heads", "group"}, {"groups"}},
      {"Mul", {"tokens", "group"}, {"rows"}},
      {"Concat", {"same", "groups", "rows", "same"}, {"by_group"}, first_axis},
      {"Concat", {"same", "heads", "tokens", "same"}, {"by_head"}, first_axis},
      {"Transpose", {"query"}, {"queries"}, swap},
      {"Transpose", {"key"}, {"keys"}, {{"perm", Ints{0, 2, 3, 1}}}},
      {"Transpose", {"value"}, {"values"}, swap},
      {"Reshape", {"queries", "by_group"}, {"grouped_queries"}},
      {"MatMul", {"grouped_queries", "keys"}, {"grouped_products"}},
      {"Reshape", {"grouped_products", "by_head"}, {"products"}},
  };
  if (is_capped) {
    function.defaults["inner_scale"] = 1.0F;
    append(function, {
                         from_attribute("inner_scale", "value_float"),
                         {"Mul", {"products", "inner_scale"}, {"scaled_products"}},
                         {"Tanh", {"scaled_products"}, {"capped_products"}},
                     });
  }
  append(function, {
                       {"Mul", {is_capped ? "capped_products" : "products", "scale"}, {"scores"}},
                       {"Add", {"scores", "mask"}, {"masked_scores"}},
                       {"Softmax", {"masked_scores"}, {"weights"}},
                       {"Reshape", {"weights", "by_group"}, {"grouped_weights"}},
                       {"MatMul", {"grouped_weights", "values"}, {"grouped_results"}},
                       {"Reshape", {"grouped_results", "by_head"}, {"results"}},
                       {"Transpose", {"results"}, {"y"}, swap},
                   });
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
