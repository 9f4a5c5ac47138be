#include "samebits/onnx/stored_weights.h"

#include <utility>

#include "samebits/nodes/linear.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/tiled.h"
#include "samebits/onnx/compact_scales.h"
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

  ValueId in_float32(ValueId value) {
    return graph_.values[value].dtype == DType::kFloat32
               ? value
               : emit("Cast", {value}, {{"to", onnx_code(DType::kFloat32)}});
  }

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

  ValueId decoded(const Value& value) {
    const QTensor& weight = *value.weight;
    if (weight.format().is_plain()) {
      return in_float32(part_of(value, "", weight.codes()));
    }
    const auto& [axis, tile_size] = weight.granularity();
    if (!weight.format().is_integer() || (tile_size && weight.shape().rank() != 2)) {
      throw ValueError("the weight '", value.name, "' of format ", weight.format().name,
                       " has no form in ONNX, which takes integers, in tiles only for a matrix");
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

}  // namespace

Graph lower_weights(Graph graph) {
  WeightLowering(graph).run();
  return graph;
}

std::optional<Node> raise_weights(GraphBuilder& graph, const Node& node) {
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
