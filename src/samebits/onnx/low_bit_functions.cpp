// The rotation, and the decoders of narrow codes and of tables, as model-local functions.
// functions.h has the rules.
#include <bit>

#include "samebits/formats/trellis.h"
#include "samebits/onnx/functions.h"

namespace samebits::onnx {

namespace {

Tensor int64_scalar(int64_t value) { return Tensor::filled(DType::kInt64, {}, value); }

Tensor floats_of(std::span<const float> values) {
  return Tensor::of(std::vector(values.begin(), values.end()));
}

// From int32 `codes` to the `indices` of their levels: those of an odd parity follow the others.
std::vector<Node> trellis_indices(const Format& format) {
  const auto int32 = [](int32_t value) { return Tensor::filled(DType::kInt32, {}, value); };
  std::vector<Node> nodes{
      constant("top_bit", int32(1 << (format.bits - 1))),
      constant("code_count", int32(1 << format.bits)),
      constant("two", int32(2)),
      constant("zero", int64_scalar(0)),
      constant("one", int64_scalar(1)),
      constant("second_axis", Tensor::of(Ints{1})),
      constant("chain_rows", int64_scalar(kTrellisOutputs)),
      {"Div", {"codes", "top_bit"}, {"top_bits"}},
      {"Gather", {"shape", "zero"}, {"row_count"}},
      {"Range", {"zero", "row_count", "one"}, {"rows"}},
      {"Mod", {"rows", "chain_rows"}, {"row_places"}},
      {"Unsqueeze", {"row_places", "second_axis"}, {"places"}},
      constant("sum_0", int32(0)),
  };
  for (int index = 0; index < kTrellisTapCount; ++index) {
    const auto own = [&](const char* name) { return concat(name, '_', index); };
    nodes.insert(
        nodes.end(),
        {
            constant(own("distance").c_str(), int64_scalar(trellis_distance(kTrellisTaps[index]))),
            {"Sub", {"rows", own("distance")}, {own("back")}},
            {"Max", {own("back"), "zero"}, {own("earlier")}},
            {"Gather", {"top_bits", own("earlier")}, {own("bits")}},
            {"GreaterOrEqual", {"places", own("distance")}, {own("is_linked")}},
            {"Where", {own("is_linked"), own("bits"), "sum_0"}, {own("linked")}},
            {"Add", {own("sum"), own("linked")}, {concat("sum_", index + 1)}},
        });
  }
  nodes.insert(nodes.end(), {
                                {"Mod", {concat("sum_", kTrellisTapCount), "two"}, {"parities"}},
                                {"Mul", {"parities", "code_count"}, {"offsets"}},
                                {"Add", {"codes", "offsets"}, {"indices"}},
                            });
  return nodes;
}

Tensor values_of(const Format& format) {
  if (format.table != nullptr) {
    return floats_of(format.table->values);
  }
  const int count = 1 << format.bits;
  std::vector<float> levels(2 * static_cast<size_t>(count));
  for (int code = 0; code < count; ++code) {
    levels[code] = format.levels->of_code[code];
    levels[count + code] = -1 - levels[code];
  }
  return Tensor::of(levels);
}

// "float8_e5m2" gives "DecodeFloat8E5m2".
std::string decoder_name(std::string_view format) {
  std::string name = "Decode";
  for (size_t at = 0; at < format.size(); ++at) {
    if (format[at] != '_') {
      const bool is_capital = (at == 0 || format[at - 1] == '_') && format[at] >= 'a';
      name += is_capital ? static_cast<char>(format[at] - 'a' + 'A') : format[at];
    }
  }
  return name;
}

}  // namespace

// Eight codes fill `bits` bytes, and each code lies within two neighbouring ones.
Function make_unpack(const char* name, bool is_signed) {
  return make_function(
      name, {"bytes", "shape", "bits"}, {"codes"},
      {
          constant("none", Tensor::of(Ints{0})),
          constant("any", Tensor::of(Ints{-1})),
          constant("eight", Tensor::of(Ints{8})),
          constant("places", Tensor::of(Ints{0, 1, 2, 3, 4, 5, 6, 7})),
          constant("wide_powers", Tensor::of(Ints{1, 2, 4, 8, 16, 32, 64, 128, 256})),
          cast("wide_powers", "powers", DType::kInt32),
          {"Concat", {"none", "bits"}, {"pads"}, {{"axis", int64_t{0}}}},
          {"Pad", {"bytes", "pads"}, {"padded"}},
          {"Shape", {"padded"}, {"size"}},
          {"Mod", {"size", "bits"}, {"spare"}},
          {"Sub", {"size", "spare"}, {"whole"}},
          {"Slice", {"padded", "none", "whole"}, {"words"}},
          {"Concat", {"any", "bits"}, {"words_shape"}, {{"axis", int64_t{0}}}},
          {"Reshape", {"words", "words_shape"}, {"byte_rows"}},
          cast("byte_rows", "rows", DType::kInt32),
          {"Mul", {"places", "bits"}, {"offsets"}},
          {"Div", {"offsets", "eight"}, {"first_bytes"}},
          {"Sub", {"first_bytes", "any"}, {"next_bytes"}},
          {"Mod", {"next_bytes", "bits"}, {"second_bytes"}},
          {"Gather", {"rows", "first_bytes"}, {"low"}, {{"axis", int64_t{1}}}},
          {"Gather", {"rows", "second_bytes"}, {"high"}, {{"axis", int64_t{1}}}},
          {"Gather", {"powers", "eight"}, {"byte_span"}},
          {"Mul", {"high", "byte_span"}, {"raised"}},
          {"Add", {"low", "raised"}, {"pairs"}},
          {"Mod", {"offsets", "eight"}, {"shifts"}},
          {"Gather", {"powers", "shifts"}, {"divisors"}},
          {"Div", {"pairs", "divisors"}, {"shifted"}},
          {"Gather", {"powers", "bits"}, {"span"}},
          {"Add", {"bits", "any"}, {"sign_bit"}},
          is_signed ? Node{"Gather", {"powers", "sign_bit"}, {"offset"}}
                    : Node{"Sub", {"span", "span"}, {"offset"}},
          {"Add", {"shifted", "offset"}, {"offset_codes"}},
          {"Mod", {"offset_codes", "span"}, {"masked"}},
          {"Sub", {"masked", "offset"}, {"wide_codes"}},
          cast("wide_codes", "code_rows", is_signed ? DType::kInt8 : DType::kUInt8),
          {"Reshape", {"code_rows", "any"}, {"padded_codes"}},
          {"ReduceProd", {"shape"}, {"count"}},
          {"Slice", {"padded_codes", "none", "count"}, {"flat_codes"}},
          {"Reshape", {"flat_codes", "shape"}, {"codes"}},
      });
}

Function make_decoder(const Format& format) {
  if (format.blocks != nullptr) {
    return make_block_decoder(decoder_name(format.name).c_str(), format);
  }
  Function function = make_function(decoder_name(format.name).c_str(),
                                    {"bytes", "shape", "scale", "tile_size"}, {"weight"});
  if (format.is_packed()) {
    function.nodes = {constant("bits", Tensor::of(Ints{format.bits}))};
    // The two bodies keep their values apart by a prefix.
    for (Node node : make_unpack("", false).nodes) {
      for (std::vector<std::string>* names : {&node.inputs, &node.outputs}) {
        for (std::string& name : *names) {
          name.insert(0, name == "bytes" || name == "shape" || name == "bits" ? "" : "unpack_");
        }
      }
      function.nodes.push_back(std::move(node));
    }
  } else {
    function.nodes = {{"Reshape", {"bytes", "shape"}, {"unpack_codes"}}};
  }
  append(function, {cast("unpack_codes", "codes", DType::kInt32)});
  if (format.is_trellis()) {
    append(function, trellis_indices(format));
  }
  if (format.scale_table == nullptr) {
    append(function, {cast("scale", "tile_scales", DType::kFloat32)});
  } else {
    append(function, {
                         constant("scale_values", floats_of(format.scale_table->values)),
                         cast("scale", "scale_codes", DType::kInt32),
                         {"Gather", {"scale_values", "scale_codes"}, {"tile_scales"}},
                     });
  }
  if (format.has_tensor_scale) {
    function.inputs.emplace_back("tensor_scale");
    append(function, {{"Mul", {"tile_scales", "tensor_scale"}, {"whole_scales"}}});
  }
  append(function,
         {
             constant("values", values_of(format)),
             constant("start", int64_scalar(0)),
             constant("step", int64_scalar(1)),
             {"Gather", {"values", format.is_trellis() ? "indices" : "codes"}, {"unscaled"}},
             {"Gather", {"shape", "step"}, {"row_size"}},
             {"Range", {"start", "row_size", "step"}, {"columns"}},
             {"Div", {"columns", "tile_size"}, {"tiles"}},
             {"Gather",
              {format.has_tensor_scale ? "whole_scales" : "tile_scales", "tiles"},
              {"scales"},
              {{"axis", int64_t{1}}}},
             {"Mul", {"unscaled", "scales"}, {"weight"}},
         });
  return function;
}

Function make_hadamard(bool is_transposed) {
  Tensor matrix(DType::kFloat32, {kHadamardOrder, kHadamardOrder});
  for (int64_t at = 0; at < matrix.count(); ++at) {
    const auto shared_bits = static_cast<uint64_t>(at / kHadamardOrder & at % kHadamardOrder);
    matrix.data<float>()[at] = std::popcount(shared_bits) % 2 == 0 ? 1 : -1;
  }
  const Attributes keep_zeros{{"allowzero", int64_t{1}}};
  // Each of the two takes a value of x's shape to another.
  const auto within = [&](const char* from, const char* to) {
    return std::vector<Node>{
        {"Reshape", {from, "blocks_shape"}, {"blocks"}},
        {"MatMul", {"blocks", "matrix"}, {"mixed_blocks"}},
        {"Reshape", {"mixed_blocks", "shape"}, {to}, keep_zeros},
    };
  };
  const auto across = [&](const char* from, const char* to) {
    return std::vector<Node>{
        {"Reshape", {from, "stacks_shape"}, {"stacks"}},
        {"MatMul", {"matrix", "stacks"}, {"mixed_stacks"}},
        {"Reshape", {"mixed_stacks", "shape"}, {to}, keep_zeros},
    };
  };
  Function function = make_function(
      is_transposed ? "TransposedHadamard" : "Hadamard", {"x", "gain", "signs"}, {"y"},
      {
          constant("matrix", matrix),
          constant("order", Tensor::of(Ints{kHadamardOrder})),
          constant("blocks_shape", Tensor::of(Ints{-1, kHadamardOrder})),
          {"Shape", {"x"}, {"shape"}},
          {"Shape", {"gain"}, {"size"}},
          {"Div", {"size", "order"}, {"width"}},
          {"Concat", {"blocks_shape", "width"}, {"stacks_shape"}, {{"axis", int64_t{0}}}},
      });
  if (!is_transposed) {
    append(function, {{"Mul", {"x", "gain"}, {"scaled"}}});
  }
  append(function, is_transposed ? across("x", "mixed") : within("scaled", "mixed"));
  append(function, {{"Mul", {"mixed", "signs"}, {"signed"}}});
  append(function, is_transposed ? within("signed", "unscaled") : across("signed", "y"));
  if (is_transposed) {
    append(function, {{"Mul", {"unscaled", "gain"}, {"y"}}});
  }
  return function;
}

}  // namespace samebits::onnx
