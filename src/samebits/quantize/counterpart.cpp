#include "samebits/quantize/counterpart.h"

#include <algorithm>
#include <set>

#include "samebits/nodes/operator.h"
#include "samebits/quantize/rewrite.h"

namespace samebits {

namespace {

bool prepares_input(const Node& node) {
  return operator_of(node).converts_input || node.name.ends_with(kSmoothingSuffix);
}

const Node* producer_of(const Graph& graph, ValueId value) {
  const auto found = std::find_if(graph.nodes.begin(), graph.nodes.end(),
                                  [&](const Node& node) { return node.outputs[0] == value; });
  return found == graph.nodes.end() ? nullptr : &*found;
}

const Node* first_reader_of(const Graph& graph, ValueId value) {
  const auto found = std::find_if(graph.nodes.begin(), graph.nodes.end(), [&](const Node& node) {
    return std::count(node.inputs.begin(), node.inputs.end(), value) > 0;
  });
  return found == graph.nodes.end() ? nullptr : &*found;
}

// False if some value is neither the input, nor a constant, nor made of those.
bool describe(Counterpart& part) {
  std::set<ValueId> known{part.graph.inputs[0].value, kNoValue};
  for (const Node& node : part.graph.nodes) {
    for (const ValueId input : node.inputs) {
      if (!known.insert(input).second) {
        continue;
      }
      const Tensor& constant = part.graph.values[input].constant;
      if (const QTensor* weight = part.graph.values[input].weight.get()) {
        part.bytes += weight->stored_bytes();
        part.weights = weight->format().is_plain() ? part.weights : weight->format().name;
        continue;
      }
      if (!constant) {
        return false;
      }
      part.bytes += constant.bytes();
      if (size_of(constant.dtype()) == 1 && constant.rank() > 1 && part.weights == "float") {
        part.weights = "int8";
      }
    }
    known.insert(node.outputs.begin(), node.outputs.end());
    if (node.op == "Unpack") {
      part.weights = "int4";
    } else if (node.op == "QuantizeLinear") {
      part.activations = "static";
    } else if (operator_of(node).quantizes_dynamically) {
      part.activations = "dynamic";
    }
  }
  return true;
}

}  // namespace

std::optional<Counterpart> find_counterpart(const Graph& quantized, const Layer& layer) {
  // ONNX Runtime's quantizer adds a suffix when it replaces a node.
  const auto product =
      std::find_if(quantized.nodes.begin(), quantized.nodes.end(), [&](const Node& node) {
        return operator_of(node).is_layer &&
               (node.name == layer.name || node.name == layer.name + "_quant");
      });
  if (product == quantized.nodes.end()) {
    return std::nullopt;
  }
  const bool is_lookup = layer.op == "embedding";
  ValueId start = is_lookup ? product->inputs.back() : product->input(0);
  for (const Node* step = producer_of(quantized, start); step != nullptr && prepares_input(*step);
       step = producer_of(quantized, start)) {
    start = step->input(0);
  }
  Counterpart part{quantized};
  ValueId end = product->outputs[0];
  if (const Node* next = first_reader_of(quantized, end)) {
    part.includes_bias = next->op == "Add" && layer.bias_node;
    if (part.includes_bias || next->name == layer.name + "/bias" ||
        (is_lookup && next->name == concat(layer.name, kSmoothingSuffix))) {
      end = next->outputs[0];
    }
  }
  std::erase_if(part.graph.nodes, [&](const Node& node) {
    return std::count(node.outputs.begin(), node.outputs.end(), start) > 0;
  });
  part.graph.inputs = {{"x", start, {}}};
  part.graph.outputs = {{"y", end, {}}};
  part.graph.remove_unused();
  const bool has_floats = quantized.values[end].dtype == DType::kFloat32 &&
                          (is_lookup || quantized.values[start].dtype == DType::kFloat32);
  return has_floats && !quantized.values[start].constant && describe(part)
             ? std::optional(std::move(part))
             : std::nullopt;
}

}  // namespace samebits
