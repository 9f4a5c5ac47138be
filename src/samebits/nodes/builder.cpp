#include "samebits/nodes/builder.h"

namespace samebits {

int GraphBuilder::rank(ValueId id) const {
  const std::optional<Dims>& shape = graph_.values[id].shape;
  return shape ? static_cast<int>(shape->size()) : -1;
}

std::optional<float> GraphBuilder::scalar_of(ValueId id) const {
  const Tensor& constant = graph_.values[id].constant;
  return constant.count() == 1 && constant.dtype() == DType::kFloat32
             ? std::optional(*constant.data<float>())
             : std::nullopt;
}

ValueId GraphBuilder::constant(Tensor tensor, std::string name) {
  return graph_.add_value(ValueInfo::of_constant(std::move(tensor)), std::move(name));
}

ValueId GraphBuilder::weight(std::shared_ptr<const QTensor> stored, std::string name,
                             bool is_transposed) {
  return graph_.add_value(ValueInfo::of_weight(std::move(stored), is_transposed), std::move(name));
}

ValueId GraphBuilder::emit(std::string op, std::vector<ValueId> inputs, Attributes attributes) {
  return emit({std::move(op), "", std::move(inputs), {}, std::move(attributes)}, 1).front();
}

std::vector<ValueId> GraphBuilder::emit(Node node, size_t outputs) {
  if (node.name.empty()) {
    node.name = node_name_;
  }
  node.outputs.resize(outputs);
  for (ValueId& output : node.outputs) {
    output = graph_.add_value({});
  }
  infer(node);
  return graph_.nodes.emplace_back(std::move(node)).outputs;
}

std::vector<const ValueInfo*> GraphBuilder::input_infos(const Node& node) const {
  std::vector<const ValueInfo*> infos;
  for (const ValueId input : node.inputs) {
    infos.push_back(input == kNoValue ? nullptr : &graph_.values[input]);
  }
  return infos;
}

void GraphBuilder::infer(const Node& node) {
  std::vector<ValueInfo> infos = infer_outputs(node, input_infos(node));
  for (size_t index = 0; index < infos.size(); ++index) {
    static_cast<ValueInfo&>(graph_.values[node.outputs[index]]) = std::move(infos[index]);
  }
}

}  // namespace samebits
