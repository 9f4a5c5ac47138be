#include "samebits/onnx/graph_budget.h"

#include "samebits/base/limits.h"

namespace samebits::onnx {

void GraphBudget::spend(size_t bytes) {
  bytes_ += static_cast<int64_t>(bytes);
  if (bytes_ > kMostGraphBytes) {
    throw ValueError("its nodes, names and attributes take more than ", kMostGraphBytes >> 20,
                     " MiB, which is the most allowed");
  }
}

void GraphBudget::spend_on(const Node& node) {
  if (++nodes_ > kMostNodes) {
    throw ValueError("it has more than ", kMostNodes,
                     " nodes, counting each call of a function, which is the most allowed");
  }
  spend(node.op.size() + node.name.size() + node.outputs.size() * sizeof(Value));
  spend_on(node.inputs);
  spend_on(node.outputs);
  spend_on(node.attributes);
}

void GraphBudget::spend_on(const Function& function) {
  spend_on(function.inputs);
  spend_on(function.outputs);
  spend_on(function.defaults);
}

void GraphBudget::spend_on(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    spend(sizeof(std::string) + name.size());
  }
}

void GraphBudget::spend_on(const Attributes& attributes) {
  for (const auto& [name, attribute] : attributes) {
    spend(sizeof(Attribute) + name.size());
    std::visit(
        [&]<typename T>(const T& held) {
          if constexpr (std::is_same_v<T, Texts>) {
            spend_on(held);
          } else if constexpr (requires { held.size(); }) {
            spend(held.size() * sizeof(typename T::value_type));
          }
        },
        attribute);
  }
}

}  // namespace samebits::onnx
