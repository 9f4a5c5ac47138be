#include "samebits/onnx/stored_weights.h"

#include <bit>
#include <cmath>
#include <utility>

#include "samebits/formats/block_parts.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/tiled.h"
#include "samebits/onnx/lift_formula.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

// What the functions DynamicLinear and Embedding take: int8 with a float32 scale for each output.
bool is_plain_int8(const ValueInfo& value, int output_axis) {
  const QTensor* weight = value.weight.get();
  return weight != nullptr && !value.is_transposed &&
         &weight->format() == &format_of(DType::kInt8) &&
         weight->granularity() == Granularity{output_axis, {}} &&
         weight->scale().dtype() == DType::kFloat32 && !weight->has_nonzero_zero_point();
}

// Float32 scales in about three bytes each, with no loss.
//
// Beside narrow codes in small tiles, the scales are a large part of a file. The scales of one row
// are of similar sizes, so the upper 16 bits of most lie within 128 of the row's median, and take
// one byte. docs/formats.md describes the form.
//
// Emits the constants, and the standard nodes that make `scale`, a matrix, of them. Returns nothing
// unless every scale is a positive, normal float32 and the file becomes smaller.
std::optional<ValueId> emit_compact_scales(GraphBuilder& graph, const Tensor& scale,
                                           const std::string& name) {
  constexpr int64_t kDecoderBytes = 4096;  // about what the nodes take
  const auto is_usual = [](float value) { return std::isnormal(value) && value > 0; };
  if (scale.dtype() != DType::kFloat32 || scale.count() < kDecoderBytes ||
      !std::all_of(scale.data<float>(), scale.data<float>() + scale.count(), is_usual)) {
    return std::nullopt;
  }
  // A scale's upper 16 bits are base + offset + 256 * carry. Few carries are not 0, so they are
  // listed, each with its distance from the last.
  const int64_t tiles = scale.shape()[1];
  Tensor lower(DType::kUInt16, scale.shape());
  Tensor offsets(DType::kUInt8, scale.shape());
  Tensor bases(DType::kInt16, {scale.shape()[0], 1});
  std::vector<uint8_t> distances{0};
  std::vector<int8_t> carries{0};
  for (int64_t at = 0, listed = 0; at < scale.count(); ++at) {
    const float* own = scale.data<float>() + at;
    int16_t& base = bases.data<int16_t>()[at / tiles];
    if (at % tiles == 0) {
      std::vector<float> row(own, own + tiles);
      std::nth_element(row.begin(), row.begin() + tiles / 2, row.end());
      base = static_cast<int16_t>((std::bit_cast<int32_t>(row[tiles / 2]) >> 16) - 128);
    }
    const int32_t above_base = (std::bit_cast<int32_t>(*own) >> 16) - base;
    lower.data<uint16_t>()[at] = static_cast<uint16_t>(std::bit_cast<int32_t>(*own));
    offsets.data<uint8_t>()[at] = static_cast<uint8_t>(above_base);
    if (above_base >> 8 != 0 || at - listed == UINT8_MAX) {
      distances.push_back(static_cast<uint8_t>(at - std::exchange(listed, at)));
      carries.push_back(static_cast<int8_t>(above_base >> 8));
    }
  }
  const Shape list{std::ssize(carries)};
  if (bases.bytes() + 2 * list[0] + kDecoderBytes >= scale.count()) {
    return std::nullopt;
  }

  using lifts::Expr;
  const auto stored = [&](const char* role, const Tensor& part) {
    return cast_to(Expr{&graph, graph.constant(part, name + role)}, DType::kInt32);
  };
  const auto int32 = [](int32_t value) { return Tensor::filled(DType::kInt32, {}, value); };
  const Expr gaps = stored(".distances", Tensor::copy_of(DType::kUInt8, list, distances.data()));
  const Expr steps = stored(".carries", Tensor::copy_of(DType::kInt8, list, carries.data()));
  const Expr flat = stored(".offsets", offsets.reshaped({scale.count()}));
  const Expr carried =
      lifts::emit("ScatterElements", {flat, lifts::emit("CumSum", {gaps, 0}), steps * int32(256)},
                  {{"reduction", std::string("add")}});
  const Expr by_row = reshaped(carried, {-1, tiles});
  const Expr upper = by_row + stored(".bases", bases);

  // ONNX cannot take bits as a float, so the significand is multiplied by a power of two.
  std::vector<float> powers(256);
  for (int32_t exponent = 1; exponent < 255; ++exponent) {
    powers[exponent] = std::bit_cast<float>(exponent << 23);
  }
  const Expr leading = (lifts::emit("Mod", {upper, int32(128)}) + int32(128)) * int32(1 << 16);
  const Expr significand = cast_to(leading + stored(".lower", lower), DType::kFloat32) * 0x1p-23F;
  return (significand * lifts::emit("Gather", {Tensor::of(powers), upper / int32(128)})).id;
}

class WeightLowering : GraphBuilder {
 public:
  using GraphBuilder::GraphBuilder;

  void run() {
    std::vector<Node> nodes = std::exchange(graph_.nodes, {});
    std::map<ValueId, std::string> pending;  // each weight, and the name of its first reader
    for (Node& node : nodes) {
      take_codes_and_scales(node);
      for (const ValueId input : node.inputs) {
        if (is_weight(input)) {
          pending.emplace(input, node.name);
        }
      }
    }
    // Weights are decoded in the order in which they and the nodes were added to the graph.
    for (Node& node : nodes) {
      while (!pending.empty() && pending.begin()->first < node.outputs[0]) {
        const auto first = pending.extract(pending.begin());
        lowered(first.key(), first.mapped());
      }
      for (ValueId& input : node.inputs) {
        input = lowered(input, node.name);
      }
      graph_.nodes.push_back(std::move(node));
    }
    for (Port& output : graph_.outputs) {
      output.value = lowered(output.value, output.name);
    }
  }

 private:
  bool is_weight(ValueId id) const {
    return id != kNoValue && graph_.values[id].weight && !graph_.values[id].constant;
  }

  // One constant for a part of a weight, however many values share that weight.
  ValueId part_of(const Value& value, std::string_view role, const Tensor& part) {
    const auto [entry, is_new] = parts_.try_emplace({value.weight.get(), std::string(role)});
    if (is_new) {
      entry->second = constant(part, role.empty() ? value.name : concat(value.name, '.', role));
    }
    return entry->second;
  }

  void take_codes_and_scales(Node& node) {
    const auto codes = [&](const Value& value) {
      return part_of(value, value.weight->format().name, value.weight->codes());
    };
    const auto scale = [&](const Value& value) {
      return part_of(value, "scale", value.weight->scale());
    };
    if (node.op == "Embedding" && is_plain_int8(graph_.values[node.input(0)], 0)) {
      const Value& table = graph_.values[node.input(0)];
      node.op = "StoredEmbedding";
      node.inputs = {codes(table), scale(table), node.input(1)};
    }
    const std::optional<LinearInput> input =
        node.op == "Linear" ? std::optional(input_of(node)) : std::nullopt;
    if (!input || !input->tiles || input->tiles->tile_size != 0) {
      return;
    }
    const ValueId id = layers_of(node).front().weight;
    const Node bare = make_linear_node("", {input->value, input->tiles}, {{id}});
    if (node.inputs == bare.inputs && node.attributes.key() == bare.attributes.key() &&
        is_plain_int8(graph_.values[id], 1)) {
      node.op = "DynamicLinear";
      node.inputs = {input->value, codes(graph_.values[id]), scale(graph_.values[id])};
    }
  }

  ValueId in_float32(ValueId value) { return cast_to(*this, value, DType::kFloat32); }

  // Codes of the weight's format, at their own width.
  ValueId codes_of(const Value& value, std::string_view role, const QTensor& codes) {
    return codes.format().is_packed() ? emit_unpack(*this, part_of(value, role, codes.storage()),
                                                    codes.format(), codes.shape())
                                      : part_of(value, role, codes.codes());
  }

  ValueId zero_points_of(const Value& value) {
    const QTensor& weight = *value.weight;
    ThreadPool caller(1);
    const DType dtype = weight.format().unpacked;
    const Tensor zeros = weight.zero_point() ? cast(caller, weight.zero_point(), dtype)
                                             : Tensor::zeros(dtype, weight.scale().shape());
    const Quantization unit =
        Quantization::as_stored(weight.format(), {zeros.shape(), {}}, Tensor::of(1.0F));
    return codes_of(value, "zero_point", QTensor::of_codes(unit, zeros));
  }

  ValueId decoded_by_function(const Value& value) {
    const QTensor& weight = *value.weight;
    const std::string format(weight.format().name);
    std::vector<ValueId> inputs{part_of(value, format, weight.storage()),
                                integers({weight.shape()[0], weight.shape()[1]})};
    if (weight.scale()) {
      inputs.insert(inputs.end(), {part_of(value, "scale", weight.scale()),
                                   integers({weight.granularity().tile_size.value()})});
    }
    if (weight.format().has_tensor_scale) {
      inputs.push_back(part_of(value, "tensor_scale", Tensor::of(weight.tensor_scale())));
    }
    const ValueId matrix = graph_.add_value(ValueInfo::of_shape(DType::kFloat32, weight.shape()));
    graph_.nodes.push_back(
        {"Decode", value.name + "/decode", inputs, {matrix}, {{"format", format}}});
    return matrix;
  }

  ValueId decoded(const Value& value) {
    const QTensor& weight = *value.weight;
    if (weight.format().is_plain()) {
      return in_float32(part_of(value, "", weight.codes()));
    }
    const auto& [axis, tile_size] = weight.granularity();
    if (tile_size ? weight.shape().rank() != 2 : !weight.format().is_integer()) {
      throw ValueError("the weight '", value.name, "' of format ", weight.format().name,
                       " has no form in ONNX, which takes integers, or a matrix in tiles");
    }
    if (!weight.format().is_integer()) {
      return decoded_by_function(value);
    }
    const std::optional<ValueId> compact =
        tile_size && weight.format().is_packed()
            ? emit_compact_scales(*this, weight.scale(), value.name + ".scale")
            : std::nullopt;
    std::vector<ValueId> inputs{
        codes_of(value, weight.format().name, weight),
        compact ? *compact : in_float32(part_of(value, "scale", weight.scale()))};
    // Other runtimes fuse a layer without tiles only if it has zero points. ONNX Runtime's exact
    // mode needs them for int8 in tiles too, so such a weight keeps any that it has.
    if (!tile_size || weight.has_nonzero_zero_point() ||
        (weight.zero_point() && !weight.format().is_packed())) {
      inputs.push_back(zero_points_of(value));
    }
    return emit("DequantizeLinear", inputs,
                tile_size ? Attributes{{"axis", int64_t{1}}, {"block_size", *tile_size}}
                          : Attributes{{"axis", axis.value_or(0)}});
  }

  ValueId lowered(ValueId id, const std::string& reader) {
    if (!is_weight(id)) {
      return id;
    }
    if (!lowered_.contains(id)) {
      const Value& value = graph_.values[id];
      set_node_name(reader + "/quantize");
      const auto [stored, is_new] = decoded_.try_emplace(value.weight.get());
      if (is_new) {
        stored->second = decoded(value);
      }
      lowered_[id] = value.is_transposed ? emit("Transpose", {stored->second}) : stored->second;
    }
    return lowered_[id];
  }

  std::map<std::pair<const QTensor*, std::string>, ValueId> parts_;
  std::map<const QTensor*, ValueId> decoded_;
  std::map<ValueId, ValueId> lowered_;
};

std::optional<ValueId> int8_weight(GraphBuilder& graph, ValueId codes_id, ValueId scale_id,
                                   int output_axis) {
  const Tensor& codes = graph[codes_id].constant;
  const Tensor& scale = graph[scale_id].constant;
  if (!codes || !scale || codes.dtype() != DType::kInt8 || codes.rank() != 2 ||
      scale.dtype() != DType::kFloat32 || scale.shape() != Shape{codes.shape()[output_axis]}) {
    return std::nullopt;
  }
  const Grouping by_output(codes.shape(), {output_axis, {}});
  return graph.weight(
      std::make_shared<QTensor>(Quantization::as_stored(format_of(DType::kInt8), by_output, scale),
                                codes),
      graph[codes_id].name);
}

// The weight that a Decode node stands for.
std::shared_ptr<const QTensor> decoded_weight(GraphBuilder& graph, const Node& node) {
  const Format& format = format_named(node.attributes.text("format", ""));
  const auto stored = [&](size_t index, const char* name, std::initializer_list<DType> dtypes,
                          std::optional<int64_t> count = {}) {
    Tensor tensor;
    if (const ValueId id = node.input(index); id != kNoValue) {
      // The reader keeps a 16-bit constant as a weight.
      const QTensor* narrow = graph[id].weight.get();
      tensor = narrow != nullptr && narrow->format().is_plain() && !graph[id].is_transposed
                   ? narrow->codes()
                   : graph[id].constant;
    }
    if (!tensor || std::ranges::count(dtypes, tensor.dtype()) == 0 ||
        tensor.count() != count.value_or(tensor.count())) {
      throw ValueError("its ", name, " must be a constant of ", *dtypes.begin(),
                       count ? concat(" with ", *count, " elements") : "");
    }
    return tensor;
  };
  const Tensor shape = stored(1, "shape", {DType::kInt64}, 2);
  if (format.blocks != nullptr) {
    return std::make_shared<const QTensor>(matrix_of_blocks(
        format, {shape.integer_at(0), shape.integer_at(1)}, stored(0, "bytes", {DType::kUInt8})));
  }
  const Grouping grouping({shape.integer_at(0), shape.integer_at(1)},
                          {0, stored(3, "tile size", {DType::kInt64}, 1).integer_at(0)});
  check_grouping(format, grouping);
  const Tensor scale = format.scale_table != nullptr
                           ? stored(2, "scale", {DType::kUInt8})
                           : stored(2, "scale", {DType::kFloat32, DType::kFloat16});
  const float tensor_scale =
      format.has_tensor_scale ? *stored(4, "tensor scale", {DType::kFloat32}, 1).data<float>() : 1;
  auto weight = std::make_shared<const QTensor>(
      Quantization::as_stored(format, grouping, scale, {}, tensor_scale),
      stored(0, "bytes", {DType::kUInt8}));
  check_reserved_codes(*weight);
  return weight;
}

}  // namespace

Graph lower_weights(Graph graph) {
  WeightLowering(graph).run();
  return graph;
}

std::optional<Node> raise_weights(GraphBuilder& graph, const Node& node) {
  if (node.op == "Decode") {
    try {
      const std::shared_ptr<const QTensor> stored = decoded_weight(graph, node);
      // The passes fold a cast that changes nothing into the weight.
      return Node{"Cast",
                  node.name,
                  {graph.weight(stored, graph[node.input(0)].name)},
                  {},
                  {{"to", onnx_code(DType::kFloat32)}}};
    } catch (const ValueError& error) {
      throw ValueError("in ", node.label(), ", ", error.what());
    }
  }
  const bool is_linear = node.op == "DynamicLinear";
  if (!is_linear && node.op != "StoredEmbedding") {
    return node;
  }
  const std::vector<ValueId>& inputs = node.inputs;
  const int first = is_linear ? 1 : 0;
  const std::optional<ValueId> weight =
      inputs.size() == 3 && std::count(inputs.begin(), inputs.end(), kNoValue) == 0
          ? int8_weight(graph, inputs[first], inputs[first + 1], first)
          : std::nullopt;
  if (is_linear && !weight) {
    throw ValueError(
        "in ", node.label(),
        ", the weight must be a constant int8 matrix with a float32 scale for each column");
  }
  if (!weight) {
    return std::nullopt;
  }
  return is_linear ? make_linear_node(node.name, {inputs[0], InputTiles{0, scaling_of(node)}},
                                      {{*weight}})
                   : Node{"Embedding", node.name, {*weight, inputs[2]}, {}, {}};
}

}  // namespace samebits
