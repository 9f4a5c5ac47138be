#include "samebits/quantize/static_plan.h"

#include <algorithm>

#include "samebits/nodes/kinds.h"
#include "samebits/nodes/operator.h"

namespace samebits {

namespace {

class StaticPlanner {
 public:
  StaticPlanner(Graph& graph, const std::map<size_t, ObserverSettings>& layers)
      : graph_(graph), values_(graph), layers_(layers), uses_(graph.count_uses()) {}

  StaticPlan plan() {
    for (size_t index = 0; index < graph_.nodes.size(); ++index) {
      offer(index);
    }
    for (size_t index = graph_.nodes.size(); index-- > 0;) {
      demand(index);
    }
    for (const Node& node : graph_.nodes) {
      const auto grid = plan_.grids.find(node.outputs[0]);
      if (grid != plan_.grids.end() && only_moves_elements(values_, node) &&
          plan_.grids.contains(node.input(0))) {
        grid->second = plan_.grids.at(node.input(0));
        plan_.observed.erase(grid->first);
      }
    }
    return std::move(plan_);
  }

 private:
  // The inputs that would be codes, if the node has a form on codes.
  std::vector<ValueId> operands_of(const Node& node) const {
    if (operator_of(node).combines_codes) {
      return node.inputs;
    }
    if (operator_of(node).averages_codes || only_moves_elements(values_, node)) {
      return {node.input(0)};
    }
    return {};
  }

  // If an element-wise node depends on one tensor alone, and so can be a lookup table: that tensor.
  std::optional<ValueId> table_source(const Node& node) const {
    std::set<ValueId> sources;
    for (const ValueId input : node.inputs) {
      if (input != kNoValue && !values_.scalar_of(input)) {
        sources.insert(sources_.contains(input) ? sources_.at(input) : input);
      }
    }
    return operator_of(node).is_elementwise && sources.size() == 1 ? std::optional(*sources.begin())
                                                                   : std::nullopt;
  }

  // The forward pass: marks the node's output if an integer operator could produce it.
  void offer(size_t index) {
    const Node& node = graph_.nodes[index];
    const ValueId output = node.outputs[0];
    if (layers_.contains(index)) {
      // A transformer's residual stream has outliers that one scale cannot hold.
      if (node.op != "MatMul") {
        offered_.insert(output);
      }
      return;
    }
    if (values_[output].dtype != DType::kFloat32) {
      return;
    }
    const std::optional<ValueId> source = table_source(node);
    const std::vector<ValueId> operands = source ? std::vector{*source} : operands_of(node);
    if (!operands.empty() && std::all_of(operands.begin(), operands.end(),
                                         [&](ValueId x) { return offered_.contains(x); })) {
      offered_.insert(output);
      // A clamp that is a result's only reader is applied when that result is requantized.
      if (source && !(clamp_of(values_, node) && uses_[*source] == 1 &&
                      clamp_of(values_, node)->input == *source)) {
        sources_[output] = *source;
      }
    }
  }

  void quantize(ValueId value, size_t layer) {
    plan_.grids[value] = value;
    plan_.observed.insert_or_assign(value, layers_.at(layer));
    demanded_[value] = layer;
  }

  // The backward pass: quantizes the inputs of a static layer, and the offered tensors before them.
  void demand(size_t index) {
    const Node& node = graph_.nodes[index];
    if (layers_.contains(index) || node.op == "Shape") {
      plan_.readers.insert(index);
      if (node.op != "Shape") {
        quantize(node.input(0), index);
      }
      return;
    }
    const auto wanted = demanded_.find(node.outputs[0]);
    if (wanted == demanded_.end() || !offered_.contains(wanted->first)) {
      return;
    }
    const size_t layer = wanted->second;
    plan_.readers.insert(index);
    if (!table_source(node)) {
      for (const ValueId operand : operands_of(node)) {
        quantize(operand, layer);
      }
      return;
    }
    for (const ValueId input : node.inputs) {
      if (const auto source = sources_.find(wanted->first);
          source != sources_.end() && source->second == input) {
        quantize(input, layer);
      } else if (offered_.contains(input)) {
        demanded_.emplace(input, layer);
      }
    }
  }

  const Graph& graph_;
  const GraphBuilder values_;
  const std::map<size_t, ObserverSettings>& layers_;
  std::vector<int> uses_;
  std::set<ValueId> offered_;
  std::map<ValueId, ValueId> sources_;
  std::map<ValueId, size_t> demanded_;
  StaticPlan plan_;
};

}  // namespace

StaticPlan plan_static(Graph& graph, const std::map<size_t, ObserverSettings>& static_layers) {
  return StaticPlanner(graph, static_layers).plan();
}

}  // namespace samebits
