// The table of operators, which each file that defines some adds its rows to.
#include "samebits/nodes/operator.h"

namespace samebits {

using AddRows = void(OperatorTable& table);
AddRows add_arithmetic_operators, add_attention_operators, add_code_operators,
    add_control_flow_operators, add_convolution_operators, add_expert_operators,
    add_gather_operators, add_generator_operators, add_layout_operators, add_linear_operators,
    add_normalization_operators, add_pad_operators, add_pool_operators, add_quantization_operators,
    add_random_operators, add_reduction_operators, add_resize_operators, add_selection_operators,
    add_spectrum_operators, add_tiled_operators, add_unary_operators, add_view_operators;

namespace {

const std::unordered_map<std::string_view, Operator>& table() {
  static const OperatorTable operators = [] {
    OperatorTable filled;
    for (AddRows* add_rows :
         {add_arithmetic_operators,   add_attention_operators,     add_code_operators,
          add_control_flow_operators, add_convolution_operators,   add_expert_operators,
          add_gather_operators,       add_generator_operators,     add_layout_operators,
          add_linear_operators,       add_normalization_operators, add_pad_operators,
          add_pool_operators,         add_quantization_operators,  add_random_operators,
          add_reduction_operators,    add_resize_operators,        add_selection_operators,
          add_spectrum_operators,     add_tiled_operators,         add_unary_operators,
          add_view_operators}) {
      add_rows(filled);
    }
    return filled;
  }();
  return operators.rows;
}

}  // namespace

void OperatorTable::add(std::string_view name, size_t min_inputs, size_t max_inputs,
                        DType (*dtype)(const Inference&), void (*shapes)(Inference&),
                        void (*run)(const Call&), const OperatorProperties& properties) {
  rows.emplace(name, Operator{properties, name, min_inputs, max_inputs, dtype, shapes, run});
}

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
