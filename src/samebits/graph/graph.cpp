#include "samebits/graph/graph.h"

namespace samebits {

ValueInfo ValueInfo::of_constant(Tensor tensor) {
  ValueInfo info = of_shape(tensor.dtype(), tensor.shape());
  if (!is_floating(tensor.dtype()) && tensor.dtype() != DType::kUInt64 && tensor.rank() <= 1 &&
      tensor.count() <= kMostTrackedElements) {
    info.elements.emplace();
    for (int64_t i = 0; i < tensor.count(); ++i) {
      info.elements->emplace_back(tensor.integer_at(i));
    }
  }
  info.constant = std::move(tensor);
  return info;
}

ValueInfo ValueInfo::of_weight(std::shared_ptr<const QTensor> weight, bool is_transposed) {
  const Shape& shape = weight->shape();
  ValueInfo info = of_shape(DType::kFloat32, is_transposed ? Shape{shape[1], shape[0]} : shape);
  info.weight = std::move(weight);
  info.is_transposed = is_transposed;
  return info;
}

std::string Node::label() const {
  return name.empty() ? concat("a ", op, " node") : concat("the ", op, " node '", name, "'");
}

ValueId Graph::add_value(ValueInfo info, std::string name) {
  values.push_back({std::move(info), std::move(name)});
  return static_cast<ValueId>(values.size() - 1);
}

std::vector<int> Graph::count_uses() const {
  std::vector<int> uses(values.size());
  for (const Node& node : nodes) {
    for (const ValueId input : node.inputs) {
      if (input != kNoValue) {
        ++uses[input];
      }
    }
  }
  for (const Port& output : outputs) {
    ++uses[output.value];
  }
  return uses;
}

void Graph::remove_unused() {
  std::vector<int> uses = count_uses();
  const auto is_unused = [&](const Node& node) {
    return std::all_of(node.outputs.begin(), node.outputs.end(),
                       [&](ValueId output) { return uses[output] == 0; });
  };
  std::for_each(nodes.rbegin(), nodes.rend(), [&](const Node& node) {
    if (is_unused(node)) {
      for (const ValueId input : node.inputs) {
        if (input != kNoValue) {
          --uses[input];
        }
      }
    }
  });
  std::erase_if(nodes, is_unused);
  for (size_t id = 0; id < values.size(); ++id) {
    if (uses[id] == 0) {
      values[id].constant = {};
      values[id].weight = {};
    }
  }
}

}  // namespace samebits
