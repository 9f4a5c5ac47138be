// Attention, in floats and in integers, as model-local functions. functions.h has the rules.
#include "samebits/kernels/kernels.h"
#include "samebits/onnx/functions.h"

namespace samebits::onnx {

namespace {

// Makes rounded_X: the codes of each head of X, and X_step: their scales.
void round_heads(Function& function, const std::string& x, float norm, bool is_int8) {
  const auto own = [&](const char* part) { return x + '_' + part; };
  append(function, {constant(own("top").c_str(), Tensor::of(is_int8 ? INT8_MAX : norm))});
  if (is_int8) {
    append(function, {
                         {"Abs", {x}, {own("sizes")}},
                         {"ReduceMax", {own("sizes"), "last_axis"}, {own("largest")}},
                         {"Add", {own("largest"), "smallest_size"}, {own("size")}},
                     });
  } else {
    append(function, {
                         {"ReduceSumSquare", {x, "last_axis"}, {own("squares")}},
                         {"Add", {own("squares"), "smallest_square"}, {own("square")}},
                         {"Sqrt", {own("square")}, {own("size")}},
                     });
  }
  append(function, {
                       {"Div", {own("size"), own("top")}, {own("step")}},
                       {"Div", {x, own("step")}, {own("in_steps")}},
                       {"Round", {own("in_steps")}, {own("codes")}},
                   });
}

// Makes rounded_query, rounded_key, value_codes and value_step.
void round_operands(Function& function, bool is_int8) {
  append(function, {
                       constant("last_axis", Tensor::of(Ints{-1})),
                       constant("smallest_size", Tensor::of(kSmallestHeadSize)),
                       {"Mul", {"smallest_size", "smallest_size"}, {"smallest_square"}},
                   });
  round_heads(function, "query", kKeyNorm, false);
  round_heads(function, "key", kKeyNorm, is_int8);
  round_heads(function, "value", kValueNorm, is_int8);
  append(function, {
                       {"Mul", {"query_codes", "query_step"}, {"rounded_query"}},
                       {"Mul", {"key_codes", "key_step"}, {"rounded_key"}},
                   });
}

// From grouped_weights to rounded_weights, which have taken the values' scales in. A row of NaN may
// become zeros.
void round_weights(Function& function) {
  append(function, {
                       from_attribute("nan_rows_are_zero", "value_int"),
                       constant("zero", Tensor::of(0.0F)),
                       constant("top_weight", Tensor::of(float{INT16_MAX})),
                       constant("top_sum", Tensor::of(kWeightsSum)),
                       {"Transpose", {"value_step"}, {"value_steps"}, {{"perm", Ints{0, 2, 3, 1}}}},
                       {"Mul", {"grouped_weights", "value_steps"}, {"folded"}},
                       {"ReduceMax", {"folded", "last_axis"}, {"peak"}},
                       {"ReduceSum", {"folded", "last_axis"}, {"mass"}},
                       {"Div", {"peak", "top_weight"}, {"step_by_peak"}},
                       {"Div", {"mass", "top_sum"}, {"step_by_mass"}},
                       {"Max", {"step_by_peak", "step_by_mass"}, {"step"}},
                       {"Div", {"folded", "step"}, {"in_steps"}},
                       {"Round", {"in_steps"}, {"codes"}},
                       {"Mul", {"codes", "step"}, {"stepped"}},
                       cast("nan_rows_are_zero", "drops_nan", DType::kBool),
                       {"IsNaN", {"mass"}, {"is_nan"}},
                       {"And", {"is_nan", "drops_nan"}, {"is_dropped"}},
                       {"Where", {"is_dropped", "zero", "stepped"}, {"rounded_weights"}},
                   });
}

}  // namespace

// The queries of a group are stacked into one product, so no key or value has to be repeated. In a
// Reshape's shape, 0 keeps the size of an axis.
OperatorFunction attention_function(const char* name, bool is_capped, int64_t code_bits) {
  const Attributes swap{{"perm", Ints{0, 2, 1, 3}}};
  const Attributes first_axis{{"axis", int64_t{0}}};
  const bool is_integer = code_bits != 0;
  OperatorFunction row{make_function(name, {"query", "key", "value", "mask"}, {"y"}), "Attention"};
  Function& function = row.function;
  function.defaults = {{"scale", 1.0F}, {"group", int64_t{1}}};
  if (is_integer) {
    row.attributes["code_bits"] = code_bits;
    function.defaults["nan_rows_are_zero"] = int64_t{0};
    round_operands(function, code_bits == 8);
  }
  append(function,
         {
             from_attribute("scale", "value_float"),
             from_attribute("group", "value_int"),
             constant("same", Tensor::of(Ints{0})),
             {"Shape", {"query"}, {"tokens"}, {{"start", int64_t{1}}, {"end", int64_t{2}}}},
             {"Shape", {"query"}, {"heads"}, {{"start", int64_t{2}}, {"end", int64_t{3}}}},
             {"Div", {"heads", "group"}, {"groups"}},
             {"Mul", {"tokens", "group"}, {"rows"}},
             {"Concat", {"same", "groups", "rows", "same"}, {"by_group"}, first_axis},
             {"Concat", {"same", "heads", "tokens", "same"}, {"by_head"}, first_axis},
             {"Transpose", {is_integer ? "rounded_query" : "query"}, {"queries"}, swap},
             {"Transpose",
              {is_integer ? "rounded_key" : "key"},
              {"keys"},
              {{"perm", Ints{0, 2, 3, 1}}}},
             {"Transpose", {is_integer ? "value_codes" : "value"}, {"values"}, swap},
             {"Reshape", {"queries", "by_group"}, {"grouped_queries"}},
             {"MatMul", {"grouped_queries", "keys"}, {"grouped_products"}},
             {"Reshape", {"grouped_products", "by_head"}, {"products"}},
         });
  if (is_capped) {
    row.attributes["is_capped"] = int64_t{1};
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
                   });
  if (is_integer) {
    round_weights(function);
  }
  append(function, {
                       {"MatMul",
                        {is_integer ? "rounded_weights" : "grouped_weights", "values"},
                        {"grouped_results"}},
                       {"Reshape", {"grouped_results", "by_head"}, {"results"}},
                       {"Transpose", {"results"}, {"y"}, swap},
                   });
  return row;
}

}  // namespace samebits::onnx
