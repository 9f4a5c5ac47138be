#include "samebits/onnx/functions.h"

#include "samebits/kernels/kernels.h"
#include "samebits/nodes/onnx_dtype.h"

namespace samebits::onnx {
namespace {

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

// (x [samples, ...]) -> uint8 codes like x, scale [samples], uint8 zero point [samples]
Function make_quantize_samples(const char* name, RowScaling scaling) {
  Function function =
      make_function(name, {"samples"}, {"sample_codes", "sample_scales", "sample_zero_points"},
                    {{"Flatten", {"samples"}, {"x"}}});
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

// (x [..., size], int64 tile size [1]) -> x, quantized tile by tile and dequantized again. Zeros
// fill the last tile; they widen no range.
Function make_round_tiles(const char* name, RowScaling scaling) {
  Function function =
      make_function(name, {"values", "tile_size"}, {"y"},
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
                    });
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

// (x [..., in], int8 weight [in, out], scale [out]) -> y [..., out]
//
// Two detours keep ONNX Runtime right. The weight is moved to uint8, because its AVX2 kernel for
// uint8 x int8 saturates. The scales meet in a MatMul, because it would fuse a Mul into an operator
// that reads only the first row's scale.
Function make_dynamic_linear(const char* name, RowScaling scaling) {
  Function function = make_function(name, {"x", "weight", "weight_scale"}, {"y"});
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

// (int8 table [rows, size], scale [rows], ids [...]) -> y [..., size]
Function make_embedding() {
  return make_function("Embedding", {"table", "scale", "ids"}, {"y"},
                       {
                           constant("last_axis", Tensor::of(Ints{-1})),
                           {"Gather", {"table", "ids"}, {"codes"}},
                           cast("codes", "float_codes", DType::kFloat32),
                           {"Gather", {"scale", "ids"}, {"row_scales"}},
                           {"Unsqueeze", {"row_scales", "last_axis"}, {"scales"}},
                           {"Mul", {"float_codes", "scales"}, {"y"}},
                       });
}

// (x) -> y, by the polynomial of simd/math.h
Function make_coarse_gelu() {
  return make_function("CoarseGelu", {"x"}, {"y"},
                       {
                           constant("tail_ends", Tensor::of(6.0F)),
                           constant("cubic", Tensor::of(0.00534950383F)),
                           constant("quadratic", Tensor::of(-0.0405627862F)),
                           constant("linear", Tensor::of(-0.0866508558F)),
                           constant("at_zero", Tensor::of(0.916211903F)),
                           {"Abs", {"x"}, {"size"}},
                           {"Min", {"size", "tail_ends"}, {"t"}},
                           {"Mul", {"t", "cubic"}, {"first_term"}},
                           {"Add", {"first_term", "quadratic"}, {"first_sum"}},
                           {"Mul", {"t", "first_sum"}, {"second_term"}},
                           {"Add", {"second_term", "linear"}, {"second_sum"}},
                           {"Mul", {"t", "second_sum"}, {"third_term"}},
                           {"Add", {"third_term", "at_zero"}, {"eighth_root"}},
                           {"Mul", {"eighth_root", "eighth_root"}, {"fourth_root"}},
                           {"Mul", {"fourth_root", "fourth_root"}, {"root"}},
                           {"Mul", {"root", "root"}, {"tail"}},
                           {"Mul", {"tail", "t"}, {"shortfall"}},
                           {"Relu", {"x"}, {"positive"}},
                           {"Sub", {"positive", "shortfall"}, {"y"}},
                       });
}

std::vector<OperatorFunction> make_operator_functions() {
  constexpr RowScaling kSymmetric = RowScaling::kSymmetric;
  constexpr RowScaling kAffine = RowScaling::kAffine;
  const auto with = [](RowScaling scaling) {
    return Attributes{{"scaling", static_cast<int64_t>(scaling)}};
  };
  std::vector<OperatorFunction> functions{
      {make_dynamic_linear("DynamicLinear", kSymmetric), "DynamicLinear", with(kSymmetric)},
      {make_dynamic_linear("DynamicAffineLinear", kAffine), "DynamicLinear", with(kAffine)},
      {make_quantize_samples("QuantizeSamples", kSymmetric), "QuantizeSamples", with(kSymmetric)},
      {make_quantize_samples("QuantizeAffineSamples", kAffine), "QuantizeSamples", with(kAffine)},
      {make_round_tiles("RoundTiles", kSymmetric), "RoundTiles", with(kSymmetric)},
      {make_round_tiles("RoundAffineTiles", kAffine), "RoundTiles", with(kAffine)},
      calibrated_tiles_function("RoundAbsmaxTiles", "absmax"),
      calibrated_tiles_function("RoundMinmaxTiles", "minmax"),
      calibrated_tiles_function("RoundRmsTiles", "rms"),
      calibrated_tiles_function("RoundFixedTiles", "fixed"),
      calibrated_tiles_function("RoundPercentileTiles", "percentile"),
      calibrated_tiles_function("RoundMseTiles", "mse"),
      {make_embedding(), "StoredEmbedding"},
      {make_unpack("UnpackSigned", true), "Unpack", {{"signed", int64_t{1}}}},
      {make_unpack("UnpackUnsigned", false), "Unpack", {{"signed", int64_t{0}}}},
      {make_rms_norm(), "RmsNorm"},
      {make_rotary(), "Rotary"},
      {make_coarse_gelu(), "CoarseGelu"},
      attention_function("CappedInt8CacheAttention", true, 8),
      attention_function("CappedIntegerAttention", true, 16),
      attention_function("Int8CacheAttention", false, 8),
      attention_function("IntegerAttention", false, 16),
      attention_function("CappedAttention", true, 0),
      attention_function("GroupedAttention", false, 0),
      {make_is_long_context(), "IsLongContext"},
      {make_expert_rows(), "ExpertRows"},
      {make_add_expert(), "AddExpert"},
      {make_hadamard(false), "Hadamard", {{"transposed", int64_t{0}}}},
      {make_hadamard(true), "Hadamard", {{"transposed", int64_t{1}}}},
  };
  for (const Format& format : all_formats()) {
    if (!format.is_plain() && !format.is_integer()) {
      functions.push_back({make_decoder(format), "Decode", {{"format", std::string(format.name)}}});
    }
  }
  return functions;
}

const std::vector<OperatorFunction>& operator_functions() {
  static const std::vector<OperatorFunction> functions = make_operator_functions();
  return functions;
}

bool same_definition(const Function& a, const Function& b) {
  const auto same_node = [](const Node& x, const Node& y) {
    return x.op == y.op && x.domain == y.domain && x.inputs == y.inputs && x.outputs == y.outputs &&
           x.references == y.references && x.attributes.key() == y.attributes.key();
  };
  return a.inputs == b.inputs && a.outputs == b.outputs &&
         std::equal(a.nodes.begin(), a.nodes.end(), b.nodes.begin(), b.nodes.end(), same_node);
}

}  // namespace

const OperatorFunction* operator_function_like(const Function& function) {
  for (const OperatorFunction& own : operator_functions()) {
    if (same_definition(own.function, function)) {
      return &own;
    }
  }
  return nullptr;
}

const OperatorFunction* operator_function_for(const samebits::Node& node) {
  for (const OperatorFunction& own : operator_functions()) {
    if (own.op != node.op) {
      continue;
    }
    Attributes fixed = node.attributes;
    std::erase_if(fixed, [&](const auto& entry) { return !own.attributes.contains(entry.first); });
    const auto left_out = std::count(node.inputs.begin(), node.inputs.end(), kNoValue);
    if (fixed.key() == own.attributes.key() &&
        std::ssize(node.inputs) - left_out == std::ssize(own.function.inputs)) {
      return &own;
    }
  }
  return nullptr;
}

Function make_function(const char* name, std::vector<std::string> inputs,
                       std::vector<std::string> outputs, std::vector<Node> nodes) {
  return {name,
          kFunctionDomain,
          std::move(inputs),
          std::move(outputs),
          {{"", kWrittenOpset}},
          std::move(nodes)};
}

void append(Function& function, const std::vector<Node>& nodes) {
  function.nodes.insert(function.nodes.end(), nodes.begin(), nodes.end());
}

Node constant(const char* name, Tensor value) {
  return {"Constant", {}, {name}, {{"value", std::move(value)}}};
}

Node from_attribute(const char* name, const char* kind) {
  Node node{"Constant", {}, {name}};
  node.references[kind] = name;
  return node;
}

Node cast(const char* from, const char* to, DType dtype) {
  return {"Cast", {from}, {to}, {{"to", onnx_code(dtype)}}};
}

}  // namespace samebits::onnx
