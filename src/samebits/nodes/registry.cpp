// The table of operators: one line for each file that defines some.
#include "samebits/nodes/operator.h"

namespace samebits {

using Family = std::vector<Operator>;
Family activation_operators();
Family arithmetic_operators();
Family attention_operators();
Family code_operators();
Family control_flow_operators();
Family convolution_operators();
Family gather_operators();
Family generator_operators();
Family layout_operators();
Family linear_operators();
Family normalization_operators();
Family pad_operators();
Family pool_operators();
Family quantization_operators();
Family reduction_operators();
Family remainder_operators();
Family resize_operators();
Family selection_operators();
Family tiled_operators();
Family unary_operators();
Family view_operators();

namespace {

Family elementwise(Family family) {
  for (Operator& op : family) {
    op.is_elementwise = true;
  }
  return family;
}

const std::map<std::string_view, Operator>& table() {
  static const auto operators = [] {
    std::map<std::string_view, Operator> by_name;
    for (const Family& family : {
             elementwise(activation_operators()),
             elementwise(arithmetic_operators()),
             attention_operators(),
             code_operators(),
             control_flow_operators(),
             convolution_operators(),
             gather_operators(),
             generator_operators(),
             layout_operators(),
             linear_operators(),
             normalization_operators(),
             pad_operators(),
             pool_operators(),
             quantization_operators(),
             reduction_operators(),
             elementwise(remainder_operators()),
             resize_operators(),
             selection_operators(),
             tiled_operators(),
             elementwise(unary_operators()),
             view_operators(),
         }) {
      for (const Operator& op : family) {
        by_name.emplace(op.name, op);
      }
    }
    return by_name;
  }();
  return operators;
}

}  // namespace

const Operator* find_operator(std::string_view name) {
  const auto found = table().find(name);
  return found == table().end() ? nullptr : &found->second;
}

const Operator& operator_of(const Node& node) {
  const Operator* op = find_operator(node.op);
  if (op == nullptr) {
    throw ModelError("samebits has no operator ", node.op);
  }
  return *op;
}

std::vector<const Operator*> all_operators() {
  std::vector<const Operator*> operators;
  for (const auto& [name, op] : table()) {
    operators.push_back(&op);
  }
  return operators;
}

}  // namespace samebits
