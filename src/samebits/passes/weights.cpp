// Keeps quantized constants in their own format: a DequantizeLinear of constants becomes a weight,
// and a lookup in a weight an Embedding. See nodes/weights.h.
#include "samebits/nodes/weights.h"

#include "samebits/nodes/tiled.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

// Folding leaves some nodes of constants alone: Unpack, what follows it, and large results.
constexpr int kMostUnfoldedSteps = 3;

// The value as a constant, if at most `steps` nodes make it from constants; else the value itself.
ValueId computed(Rewriter& graph, ValueId value, int steps = kMostUnfoldedSteps) {
  const Node* node = graph.producer(value);
  if (node == nullptr || steps == 0 || node->outputs.size() != 1 || !node->bodies.empty() ||
      operator_of(*node).prepare != nullptr) {
    return value;
  }
  std::vector<ValueId> inputs;
  for (const ValueId input : node->inputs) {
    inputs.push_back(computed(graph, input, steps - 1));
    if (!graph.are_fixed(inputs)) {
      return value;
    }
  }
  return graph.compute(node->op, inputs, node->attributes);
}

// The format in which the file has these codes.
const Format& stored_format(Rewriter& graph, ValueId codes) {
  const Node* moved = graph.producer(codes, "Transpose");
  const Node* unpack = graph.producer(moved != nullptr ? moved->input(0) : codes, "Unpack");
  return unpack != nullptr ? unpacked_format(graph, *unpack) : format_of(graph[codes].dtype);
}

// Nothing if a QTensor cannot say which elements share a scale.
std::optional<Granularity> granularity_of(const Node& dequantize, const Tensor& scale, int rank) {
  const int64_t block = dequantize.attributes.integer("block_size", 0);
  if (block > 0 && rank == 2 && scale.rank() == 2) {
    return Granularity{0, block};
  }
  if (scale.count() == 1 || block > 0) {
    return scale.count() == 1 ? std::optional(Granularity{}) : std::nullopt;
  }
  return Granularity{normalize_axis(dequantize.attributes.integer("axis", 1), rank), {}};
}

// A file can cast narrow codes to bytes, and give them zero points that only bytes hold.
bool holds_all(const Format& format, const Tensor& zero_points) {
  for (int64_t i = 0; i < zero_points.count(); ++i) {
    if (const int64_t zero = zero_points.integer_at(i);
        zero < format.lowest || zero > format.highest) {
      return false;
    }
  }
  return true;
}

// Every input of the node but its codes is a constant.
std::optional<ValueId> as_weight(Rewriter& graph, const Node& node) {
  const ValueId codes = node.input(0);
  const Node* unpack = graph.producer(codes, "Unpack");
  const std::optional<Shape> shape =
      graph[codes].shape ? concrete(*graph[codes].shape) : std::nullopt;
  if (!shape || shape->rank() < 2 || shape->count() == 0 || size_of(graph[codes].dtype) != 1) {
    return std::nullopt;
  }
  const Value& scale = graph[node.input(1)];
  const std::optional<Granularity> granularity =
      granularity_of(node, scale.constant, shape->rank());
  const bool has_zero_points = node.input(2) != kNoValue;
  const Tensor zero_points = has_zero_points ? graph[node.input(2)].constant : Tensor();
  const Format& format = stored_format(graph, codes);
  if (!granularity || (has_zero_points && zero_points.count() != scale.constant.count()) ||
      !holds_all(format, zero_points)) {
    return std::nullopt;
  }
  // A QTensor's tiles run along its last axis, so a matrix that has them down its columns is
  // turned.
  const bool is_turned =
      granularity->tile_size && normalize_axis(node.attributes.integer("axis", 1), 2) == 0;
  const auto stored = [&](ValueId id) {
    return graph[is_turned && graph.rank(id) == 2 ? graph.compute("Transpose", {id}) : id].constant;
  };
  const bool is_as_stored = unpack != nullptr && !is_turned;
  const ValueId source = is_as_stored ? unpack->input(0) : computed(graph, codes);
  const Grouping grouping(is_turned ? Shape{(*shape)[1], (*shape)[0]} : *shape, *granularity);
  if (!graph[source].constant || grouping.groups() != scale.constant.count()) {
    return std::nullopt;
  }
  const bool has_narrow_scales =
      scale.weight && scale.weight->format().is_plain() && !scale.is_transposed && !is_turned;
  const Quantization quantization = Quantization::as_stored(
      format, grouping, has_narrow_scales ? scale.weight->codes() : stored(node.input(1)),
      has_zero_points ? stored(node.input(2)) : Tensor());
  return graph.weight(
      std::make_shared<QTensor>(is_as_stored ? QTensor(quantization, graph[source].constant)
                                             : QTensor::of_codes(quantization, stored(source))),
      graph[source].name, is_turned);
}

}  // namespace

RewriteRule keep_weight_stored() {
  const Pattern reader = op("DequantizeLinear") | op("Cast", {op("Unpack")});
  return reader.rewrite([](Rewriter& graph, Match& m) {
    Node known = m.root();
    for (ValueId& parameter : std::span(known.inputs).subspan(1)) {
      parameter = computed(graph, parameter);
    }
    if (!graph.are_fixed(std::span(known.inputs).subspan(1))) {
      return kNoValue;
    }
    if (const auto weight = known.op == "Cast" ? std::nullopt : as_weight(graph, known)) {
      return *weight;
    }
    known.inputs[0] = computed(graph, known.inputs[0]);
    return graph.are_fixed(known.inputs) ? graph.compute(known.op, known.inputs, known.attributes)
                                         : kNoValue;
  });
}

RewriteRule make_embedding() {
  return op("Gather", {any("table").rank(2)}).rewrite([](Rewriter& graph, Match& m) {
    const Value& table = graph[m["table"]];
    const bool picks_rows = table.weight && !table.is_transposed && has_scales_by(table, 0) &&
                            normalize_axis(m.root().attributes.integer("axis", 0), 2) == 0;
    return picks_rows ? graph.emit("Embedding", m.root().inputs) : kNoValue;
  });
}

}  // namespace samebits
