#include "samebits/onnx/functions.h"

#include "samebits/nodes/onnx_dtype.h"

namespace samebits::onnx {
namespace {

Node constant(const char* name, Tensor value) {
  return {"Constant", {}, {name}, {{"value", std::move(value)}}};
}

Node cast(const char* from, const char* to, DType dtype) {
  return {"Cast", {from}, {to}, {{"to", onnx_code(dtype)}}};
}

// Each of these two makes `exact_scale`.
std::vector<Node> symmetric_scale() {
  return {
      constant("half_range", Tensor::of(127.5F)),
      {"Abs", {"x"}, {"size"}},
      {"ReduceMax", {"size", "last_axis"}, {"absmax"}},
      {"Div", {"absmax", "half_range"}, {"exact_scale"}},
  };
}

std::vector<Node> affine_scale() {
  return {
      {"ReduceMin", {"x", "last_axis"}, {"smallest"}},
      {"ReduceMax", {"x", "last_axis"}, {"largest"}},
      {"Min", {"smallest", "zero"}, {"low"}},
      {"Max", {"largest", "zero"}, {"high"}},
      {"Sub", {"high", "low"}, {"width"}},
      {"Div", {"width", "top"}, {"exact_scale"}},
  };
}

std::vector<Node> affine_zero_point() {
  return {
      {"Div", {"low", "scale"}, {"scaled_low"}},
      {"Neg", {"scaled_low"}, {"exact_zero_point"}},
      {"Round", {"exact_zero_point"}, {"zero_point"}},
  };
}

void append(Function& function, const std::vector<Node>& nodes) {
  function.nodes.insert(function.nodes.end(), nodes.begin(), nodes.end());
}

// From `x` to `codes`, with a `scale` and a float `zero_point` for each row.
void quantize_rows(Function& function, RowScaling scaling) {
  const bool is_affine = scaling == RowScaling::kAffine;
  append(function, {
                       constant("first_axis", Tensor::of(Ints{0})),
                       constant("last_axis", Tensor::of(Ints{-1})),
                       constant("zero", Tensor::of(0.0F)),
                       constant("one", Tensor::of(1.0F)),
                       constant("top", Tensor::of(float{UINT8_MAX})),
                       constant("smallest_scale", Tensor::of(kSmallestScale)),
                       constant("offset", Tensor::of(float{kCodeOffset})),
                   });
  append(function, is_affine ? affine_scale() : symmetric_scale());
  append(function, {
                       {"Less", {"exact_scale", "smallest_scale"}, {"too_small"}},
                       {"Where", {"too_small", "one", "exact_scale"}, {"scale"}},
                   });
  append(function, is_affine ? affine_zero_point()
                             : std::vector{constant("zero_point", Tensor::of(float{kCodeOffset}))});
  append(function, {
                       {"Reciprocal", {"scale"}, {"inverse"}},
                       {"Mul", {"x", "inverse"}, {"scaled"}},
                       {"Round", {"scaled"}, {"rounded"}},
                       {"Add", {"rounded", "zero_point"}, {"shifted"}},
                       {"Clip", {"shifted", "zero", "top"}, {"float_codes"}},
                       cast("float_codes", "codes", DType::kUInt8),
                   });
}

// Makes `row_scale`: the scale, or NaN for a row that is not finite.
void poison_scales(Function& function) {
  append(function, {
                       {"Sub", {"x", "x"}, {"nan_unless_finite"}},
                       {"ReduceSum", {"nan_unless_finite", "last_axis"}, {"row_nan_unless_finite"}},
                       {"Add", {"scale", "row_nan_unless_finite"}, {"row_scale"}},
                   });
}

Function make_quantize_samples(RowScaling scaling) {
  Function function{scaling == RowScaling::kAffine ? "QuantizeAffineSamples" : "QuantizeSamples",
                    kFunctionDomain,
                    {"samples"},
                    {"sample_codes", "sample_scales", "sample_zero_points"},
                    {{"", kWrittenOpset}},
                    {{"Flatten", {"samples"}, {"x"}}}};
  quantize_rows(function, scaling);
  poison_scales(function);
  append(function,
         {
             {"Shape", {"samples"}, {"shape"}},
             {"Reshape", {"codes", "shape"}, {"sample_codes"}, {{"allowzero", int64_t{1}}}},
             {"Squeeze", {"row_scale", "last_axis"}, {"sample_scales"}},
             {"Shape", {"scale"}, {"scale_shape"}},
             {"Expand", {"zero_point", "scale_shape"}, {"row_zero_points"}},
             {"Squeeze", {"row_zero_points", "last_axis"}, {"float_zero_points"}},
             cast("float_zero_points", "sample_zero_points", DType::kUInt8),
         });
  return function;
}

// Zeros fill the last tile; they widen no range.
Function make_round_tiles(RowScaling scaling) {
  Function function{scaling == RowScaling::kAffine ? "RoundAffineTiles" : "RoundTiles",
                    kFunctionDomain,
                    {"values", "tile_size"},
                    {"y"},
                    {{"", kWrittenOpset}},
                    {
                        constant("none", Tensor::of(Ints{0})),
                        constant("any", Tensor::of(Ints{-1})),
                        {"Shape", {"values"}, {"size_of_row"}, {{"start", int64_t{-1}}}},
                        {"Neg", {"size_of_row"}, {"negated_size"}},
                        {"Mod", {"negated_size", "tile_size"}, {"missing"}},
                        {"Concat", {"none", "missing"}, {"pads"}, {{"axis", int64_t{0}}}},
                        {"Pad", {"values", "pads", "", "any"}, {"padded"}},
                        {"Concat", {"any", "tile_size"}, {"tiles_shape"}, {{"axis", int64_t{0}}}},
                        {"Reshape", {"padded", "tiles_shape"}, {"x"}},
                    }};
  quantize_rows(function, scaling);
  poison_scales(function);
  append(function,
         {
             cast("codes", "kept_codes", DType::kFloat32),
             {"Sub", {"kept_codes", "zero_point"}, {"centred"}},
             {"Mul", {"centred", "row_scale"}, {"tiles"}},
             {"Shape", {"padded"}, {"padded_shape"}},
             {"Reshape", {"tiles", "padded_shape"}, {"rows"}, {{"allowzero", int64_t{1}}}},
             {"Slice", {"rows", "none", "size_of_row", "any"}, {"y"}},
         });
  return function;
}

std::optional<RowScaling> scaling_with_body(const Function& function,
                                            const Function& (*body_for)(RowScaling)) {
  for (const RowScaling scaling : {RowScaling::kSymmetric, RowScaling::kAffine}) {
    if (same_definition(function, body_for(scaling))) {
      return scaling;
    }
  }
  return std::nullopt;
}

// Two detours keep ONNX Runtime right. The weight is moved to uint8, because its AVX2 kernel for
// uint8 x int8 saturates. The scales meet in a MatMul, because it would fuse a Mul into an operator
// that reads only the first row's scale.
Function make_dynamic_linear(RowScaling scaling) {
  Function function{scaling == RowScaling::kAffine ? "DynamicAffineLinear" : "DynamicLinear",
                    kFunctionDomain,
                    {"x", "weight", "weight_scale"},
                    {"y"},
                    {{"", kWrittenOpset}},
                    {}};
  quantize_rows(function, scaling);
  append(
      function,
      {
          cast("weight", "float_weight", DType::kFloat32),
          {"Add", {"float_weight", "offset"}, {"offset_weight"}},
          cast("offset_weight", "unsigned_weight", DType::kUInt8),
          cast("offset", "weight_zero_point", DType::kUInt8),
          {"MatMulInteger", {"codes", "unsigned_weight", "", "weight_zero_point"}, {"code_sums"}},
          cast("weight", "wide_weight", DType::kInt32),
          {"ReduceSum", {"wide_weight", "first_axis"}, {"weight_sums"}, {{"keepdims", int64_t{0}}}},
          cast("zero_point", "wide_zero_point", DType::kInt32),
          {"Mul", {"wide_zero_point", "weight_sums"}, {"zero_sums"}},
          {"Sub", {"code_sums", "zero_sums"}, {"sums"}},
          cast("sums", "float_sums", DType::kFloat32),
      });
  poison_scales(function);
  append(function, {
                       {"Unsqueeze", {"weight_scale", "first_axis"}, {"column_scales"}},
                       {"MatMul", {"row_scale", "column_scales"}, {"scales"}},
                       {"Mul", {"float_sums", "scales"}, {"y"}},
                   });
  return function;
}

}  // namespace

const Function& dynamic_linear_function(RowScaling scaling) {
  static const Function symmetric = make_dynamic_linear(RowScaling::kSymmetric);
  static const Function affine = make_dynamic_linear(RowScaling::kAffine);
  return scaling == RowScaling::kAffine ? affine : symmetric;
}

std::optional<RowScaling> as_dynamic_linear(const Function& function) {
  return scaling_with_body(function, dynamic_linear_function);
}

const Function& quantize_samples_function(RowScaling scaling) {
  static const Function symmetric = make_quantize_samples(RowScaling::kSymmetric);
  static const Function affine = make_quantize_samples(RowScaling::kAffine);
  return scaling == RowScaling::kAffine ? affine : symmetric;
}

std::optional<RowScaling> as_quantize_samples(const Function& function) {
  return scaling_with_body(function, quantize_samples_function);
}

const Function& round_tiles_function(RowScaling scaling) {
  static const Function symmetric = make_round_tiles(RowScaling::kSymmetric);
  static const Function affine = make_round_tiles(RowScaling::kAffine);
  return scaling == RowScaling::kAffine ? affine : symmetric;
}

std::optional<RowScaling> as_round_tiles(const Function& function) {
  return scaling_with_body(function, round_tiles_function);
}

const Function& embedding_function() {
  static const Function function{"Embedding",
                                 kFunctionDomain,
                                 {"table", "scale", "ids"},
                                 {"y"},
                                 {{"", kWrittenOpset}},
                                 {
                                     constant("last_axis", Tensor::of(Ints{-1})),
                                     {"Gather", {"table", "ids"}, {"codes"}},
                                     cast("codes", "float_codes", DType::kFloat32),
                                     {"Gather", {"scale", "ids"}, {"row_scales"}},
                                     {"Unsqueeze", {"row_scales", "last_axis"}, {"scales"}},
                                     {"Mul", {"float_codes", "scales"}, {"y"}},
                                 }};
  return function;
}

bool same_definition(const Function& a, const Function& b) {
  const auto same_node = [](const Node& x, const Node& y) {
    return x.op == y.op && x.domain == y.domain && x.inputs == y.inputs && x.outputs == y.outputs &&
           x.references == y.references && x.attributes.key() == y.attributes.key();
  };
  return a.inputs == b.inputs && a.outputs == b.outputs &&
         std::equal(a.nodes.begin(), a.nodes.end(), b.nodes.begin(), b.nodes.end(), same_node);
}

}  // namespace samebits::onnx
