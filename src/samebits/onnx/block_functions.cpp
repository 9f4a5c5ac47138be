// The decoders of formats/blocks.h, as model-local functions. functions.h has the rules.
#include "samebits/base/half.h"
#include "samebits/formats/blocks.h"
#include "samebits/onnx/functions.h"

namespace samebits::onnx {

namespace {

// Each step reads `blocks`, which is int32 [blocks, bytes].
class BlockReader {
 public:
  explicit BlockReader(Function& function) : function_(function) {}

  std::string add(const char* op, std::vector<std::string> inputs, Attributes attributes = {}) {
    std::string name = concat("value_", function_.nodes.size());
    function_.nodes.push_back({op, std::move(inputs), {name}, std::move(attributes)});
    return name;
  }
  std::string fixed(const Tensor& value) { return add("Constant", {}, {{"value", value}}); }
  std::string in_float(const std::string& x) {
    return add("Cast", {x}, cast("", "", DType::kFloat32).attributes);
  }

  // int32 [blocks, the field's count]
  std::string integers(const BlockField& field) {
    std::string sum = bits(field, false);
    if (std::ranges::any_of(field.runs(), [](const BitRun& run) { return run.position > 0; })) {
      sum = add("Add", {sum, bits(field, true)});
    }
    if (field.flip != 0) {  // which is a byte's top bit
      sum = add("Mod", {add("Add", {sum, int32s({field.flip})}), int32s({2 * field.flip})});
    }
    return field.offset != 0 ? add("Sub", {sum, int32s({field.offset})}) : sum;
  }

  // float32 [blocks, 1]. ONNX cannot take bits as a float. But among the float16s that share their
  // second byte, the first byte counts even steps.
  std::string half(int at) {
    std::vector<float> starts;
    std::vector<float> steps;
    for (int high = 0; high <= UINT8_MAX; ++high) {
      const float start = float_from_half(static_cast<uint16_t>(high << 8));
      const bool is_finite = std::isfinite(start);
      starts.push_back(is_finite ? start : 0);
      steps.push_back(is_finite ? float_from_half(static_cast<uint16_t>(high << 8 | 1)) - start
                                : 0);
    }
    const std::string high = bytes({at + 1});
    const std::string low = in_float(bytes({at}));
    const std::string start = add("Gather", {fixed(Tensor::of(starts)), high});
    const std::string step = add("Gather", {fixed(Tensor::of(steps)), high});
    return add("Add", {start, add("Mul", {low, step})});
  }

  // float32 [groups, 1]
  std::string parameters(int at, const BlockField& multipliers) {
    std::string values = half(at);
    if (multipliers.count > 0) {
      values = add("Mul", {values, in_float(integers(multipliers))});
    }
    return in_rows(values, 1);
  }

  std::string in_rows(const std::string& x, int64_t size) {
    return add("Reshape", {x, fixed(Tensor::of(Ints{-1, size}))});
  }

 private:
  std::string int32s(const std::vector<int32_t>& values) {
    return fixed(Tensor::copy_of(DType::kInt32, {std::ssize(values)}, values.data()));
  }
  std::string bytes(const std::vector<int32_t>& places) {
    return add("Gather", {"blocks", int32s(places)}, {{"axis", int64_t{1}}});
  }

  // The lowest bits of each element, or else its other ones.
  std::string bits(const BlockField& field, bool are_upper) {
    std::vector<int32_t> places(field.count);
    std::vector<int32_t> divisors(field.count, 1);
    std::vector<int32_t> spans = divisors;
    std::vector<int32_t> factors = divisors;
    for (const BitRun& run : field.runs()) {
      for (int i = 0; (run.position > 0) == are_upper && i < run.count; ++i) {
        places[run.first + i] = run.byte + i;
        divisors[run.first + i] = 1 << run.shift;
        spans[run.first + i] = 1 << run.bits;
        factors[run.first + i] = 1 << run.position;
      }
    }
    const std::string masked =
        add("Mod", {add("Div", {bytes(places), int32s(divisors)}), int32s(spans)});
    return are_upper ? add("Mul", {masked, int32s(factors)}) : masked;
  }

  Function& function_;
};

}  // namespace

Function make_block_decoder(const char* name, const Format& format) {
  const Blocks& blocks = *format.blocks;
  Function function = make_function(name, {"bytes", "shape"}, {"weight"});
  BlockReader reader(function);
  append(function, {cast(reader.in_rows("bytes", blocks.bytes).c_str(), "blocks", DType::kInt32)});
  const std::string codes = reader.in_rows(reader.integers(blocks.codes), format.group_size);
  std::string values = reader.add("Gather", {reader.fixed(Tensor::of(blocks.meanings())), codes});
  values = reader.add("Mul", {values, reader.parameters(blocks.scale_at, blocks.multipliers)});
  if (blocks.minimum_at) {
    values =
        reader.add(blocks.has_multipliers() ? "Sub" : "Add",
                   {values, reader.parameters(*blocks.minimum_at, blocks.minimum_multipliers)});
  }
  append(function, {{"Reshape", {values, "shape"}, {"weight"}}});
  return function;
}

}  // namespace samebits::onnx
