#include "samebits/quantize/counterpart.h"

#include <set>

#include "samebits/nodes/tiled.h"
#include "samebits/quantize/rewrite.h"

namespace samebits {

namespace {

// A file's codes are a weight, or a matrix of bytes, or the output of an Unpack node.
void describe(Counterpart& part) {
  for (const Value& value : part.graph.values) {
    part.bytes += value.constant ? value.constant.bytes() : 0;
    if (const QTensor* weight = value.weight.get()) {
      part.bytes += weight->stored_bytes();
      part.weights = weight->format().is_plain() ? part.weights : weight->format().name;
    } else if (value.constant.rank() > 1 && is_integer(value.dtype) && size_of(value.dtype) == 1) {
      part.weights = format_of(value.dtype).name;
    }
  }
  for (const Node& node : part.graph.nodes) {
    if (node.op == "Unpack") {
      part.weights = unpacked_format(GraphBuilder(part.graph), node).name;
    } else if (node.op == "QuantizeLinear") {
      part.activations = "static";
    } else if (operator_of(node).quantizes_dynamically) {
      part.activations = "dynamic";
    }
  }
}

}  // namespace

CounterpartFinder::CounterpartFinder(const Graph& quantized)
    : graph_(quantized), producers_(graph_.values.size()), first_readers_(graph_.values.size()) {
  for (const Node& node : graph_.nodes) {
    if (operator_of(node).is_layer) {
      products_.emplace(node.name, &node);
    }
    for (const ValueId output : node.outputs) {
      producers_[output] = &node;
    }
    for (const ValueId input : node.inputs) {
      if (input != kNoValue && first_readers_[input] == nullptr) {
        first_readers_[input] = &node;
      }
    }
  }
}

// The nodes that compute `end` from `start` and constants alone; nothing if they need more.
std::optional<Graph> CounterpartFinder::between(ValueId start, ValueId end) const {
  std::set<const Node*> needed;  // ordered as in the graph
  for (std::vector pending{end}; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (value == start || value == kNoValue || graph_.values[value].is_fixed()) {
      continue;
    }
    const Node* producer = producers_[value];
    if (producer == nullptr) {
      return std::nullopt;
    }
    if (needed.insert(producer).second) {
      pending.insert(pending.end(), producer->inputs.begin(), producer->inputs.end());
    }
  }
  Graph part;
  std::map<ValueId, ValueId> copies{{kNoValue, kNoValue}};
  const auto copy_of = [&](ValueId id) {
    return copies.contains(id)
               ? copies[id]
               : copies[id] = part.add_value(graph_.values[id], graph_.values[id].name);
  };
  for (const Node* original : needed) {
    Node& node = part.nodes.emplace_back(*original);
    std::transform(node.inputs.begin(), node.inputs.end(), node.inputs.begin(), copy_of);
    std::transform(node.outputs.begin(), node.outputs.end(), node.outputs.begin(), copy_of);
  }
  part.inputs = {{"x", copy_of(start), {}}};
  part.outputs = {{"y", copy_of(end), {}}};
  return part;
}

std::optional<Counterpart> CounterpartFinder::find(const Layer& layer) const {
  // ONNX Runtime's quantizer adds a suffix when it replaces a node.
  const auto found =
      products_.find(products_.contains(layer.name) ? layer.name : layer.name + "_quant");
  if (found == products_.end()) {
    return std::nullopt;
  }
  const bool is_lookup = layer.op == "embedding";
  ValueId start = is_lookup ? found->second->inputs.back() : found->second->input(0);
  while (producers_[start] != nullptr && (operator_of(*producers_[start]).converts_input ||
                                          producers_[start]->name.ends_with(kSmoothingSuffix))) {
    start = producers_[start]->input(0);
  }
  Counterpart part;
  ValueId end = found->second->outputs[0];
  if (const Node* next = first_readers_[end]) {
    part.includes_bias = next->op == "Add" && layer.bias_node;
    if (part.includes_bias || next->name == layer.name + "/bias" ||
        (is_lookup && next->name == concat(layer.name, kSmoothingSuffix))) {
      end = next->outputs[0];
    }
  }
  std::optional<Graph> graph = between(start, end);
  if (!graph || graph_.values[start].is_fixed() || graph_.values[end].dtype != DType::kFloat32 ||
      (!is_lookup && graph_.values[start].dtype != DType::kFloat32)) {
    return std::nullopt;
  }
  part.graph = std::move(*graph);
  describe(part);
  return part;
}

}  // namespace samebits
