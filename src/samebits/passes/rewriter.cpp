#include "samebits/passes/rewriter.h"

#include "samebits/base/float_mode.h"
#include "samebits/nodes/experts.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/weights.h"

namespace samebits {

namespace {

// Rules only shrink or lower a graph, so this is a guard; any sweep leaves a valid graph.
constexpr int kMostSweeps = 32;
// Folding may grow the constants it reads this much, as a cast from int8 does, or to a fixed size.
constexpr int64_t kFoldGrowth = 4;
constexpr int64_t kAlwaysFoldedBytes = int64_t{1} << 20;
// Constants up to this size are compared by content.
constexpr int64_t kMergedConstantBytes = 128;

// Whether this input is the matrix of a Linear or an expert, or the table of an Embedding.
bool is_layer_weight(const Node& node, size_t index) {
  if (node.op == "Linear" && index > 0) {
    return std::ranges::count(layers_of(node), node.inputs[index], &LinearLayer::weight) > 0;
  }
  return (node.op == "Embedding" && index == 0) || is_expert_weight(node, index);
}

}  // namespace

Rewriter::Rewriter(const Context& context, Graph& graph, std::span<const RewriteRule> rules)
    : GraphBuilder(graph), context_(context), rules_(rules), uses_(graph.count_uses()) {}

std::vector<NearMiss> Rewriter::apply(const Context& context, Graph& graph,
                                      std::span<const RewriteRule> rules) {
  const StandardFloatMode mode;
  graph.remove_unused();
  for (int sweeps = 1;; ++sweeps) {
    Rewriter rewriter(context, graph, rules);
    if (!rewriter.sweep() || sweeps == kMostSweeps) {
      return std::move(rewriter.near_misses_);
    }
  }
}

bool Rewriter::sweep() {
  for (const Port& input : graph_.inputs) {
    note_carriers(input.value);
  }
  for (Node& node : std::exchange(graph_.nodes, {})) {
    visit(std::move(node));
  }
  for (Port& output : graph_.outputs) {
    output.value = canonical(output.value);
  }
  graph_.remove_unused();
  return changed_;
}

void Rewriter::visit(Node node) {
  for (size_t index = 0; index < node.inputs.size(); ++index) {
    // A layer was made for its weight's format, which another value with equal elements may lack.
    if (!is_layer_weight(node, index)) {
      node.inputs[index] = canonical(node.inputs[index]);
    }
  }
  infer(node);
  if (node.bodies.empty() && !operator_of(node).is_random &&
      (fold(node) || merge_with_twin(node))) {
    changed_ = true;
    return;
  }
  const Operator& op = operator_of(node);
  for (size_t index = 0; index < node.inputs.size(); ++index) {
    if (index != op.weight_input && !is_layer_weight(node, index) && widen(node.inputs[index])) {
      node.inputs[index] = canonical(node.inputs[index]);
    }
  }
  set_node_name(node.name);
  shown_ = &node;
  for (const RewriteRule& rule : rules_) {
    const ValueId replacement = node.outputs.size() == 1 ? rule(*this, node) : kNoValue;
    if (replacement != kNoValue) {
      replace(node.outputs.front(), replacement);
      changed_ = true;
      return;
    }
  }
  graph_.nodes.push_back(std::move(node));
}

bool Rewriter::widen(ValueId id) {
  Value* value = id == kNoValue ? nullptr : &graph_.values[id];
  if (value == nullptr || !value->weight || value->constant) {
    return false;
  }
  value->constant = elements_of(context_, *value);
  return true;
}

// A node that only renames or transposes a matrix gives the same weight. That also keeps a float32
// table that is tied to a product from being held twice.
bool Rewriter::fold_weight(const Node& node) {
  if (node.op != "Transpose" && node.op != "Cast") {
    return false;
  }
  Value& input = graph_.values[node.input(0)];
  Value& output = graph_.values[node.outputs[0]];
  const bool swaps_axes =
      node.op == "Transpose" && rank(node.input(0)) == 2 && transpose_order(node, 2) == Shape{1, 0};
  if (swaps_axes && input.constant.count() > kMergedConstantBytes && !input.weight &&
      input.dtype == DType::kFloat32 && !is_used_once(node.input(0))) {
    input.weight = weight_of(input).weight;
  }
  if (!input.weight || output.dtype != DType::kFloat32 || (node.op != "Cast" && !swaps_axes)) {
    return false;
  }
  output = {ValueInfo::of_weight(input.weight, input.is_transposed != swaps_axes),
            output.name.empty() ? input.name : output.name};
  return true;
}

std::vector<Tensor> Rewriter::evaluated(const Node& node) const {
  std::deque<ValueInfo> widened;
  std::vector<const ValueInfo*> inputs = input_infos(node);
  for (const ValueInfo*& input : inputs) {
    if (input != nullptr && !input->constant && input->weight) {
      input = &widened.emplace_back(ValueInfo::of_constant(elements_of(context_, *input)));
    }
  }
  return evaluate(context_, node, inputs);
}

bool Rewriter::are_fixed(std::span<const ValueId> values) const {
  return std::all_of(values.begin(), values.end(),
                     [&](ValueId id) { return id == kNoValue || graph_.values[id].is_fixed(); });
}

bool Rewriter::fold(const Node& node) {
  const auto become = [&](ValueId output, Tensor tensor) {
    static_cast<ValueInfo&>(graph_.values[output]) = ValueInfo::of_constant(std::move(tensor));
  };
  if (Tensor known = node.outputs.size() == 1 ? tensor_from_elements(graph_.values[node.outputs[0]])
                                              : Tensor()) {
    become(node.outputs[0], std::move(known));
    return true;
  }
  // Weights stay codes until the integer rules have seen them.
  if (node.op == "DequantizeLinear" || !are_fixed(node.inputs)) {
    return false;
  }
  if (fold_weight(node)) {
    return true;
  }
  int64_t allowed = 0;
  for (const ValueInfo* input : input_infos(node)) {
    allowed +=
        input == nullptr ? 0 : bytes_of(input->dtype, *concrete(*input->shape)) * kFoldGrowth;
  }
  for (const ValueId output : node.outputs) {
    const Value& value = graph_.values[output];
    const std::optional<Shape> shape = value.shape ? concrete(*value.shape) : std::nullopt;
    if (!shape || bytes_of(value.dtype, *shape) > std::max(allowed, kAlwaysFoldedBytes) ||
        operator_of(node).fused) {
      return false;
    }
  }
  std::vector<Tensor> results = evaluated(node);
  for (size_t index = 0; index < results.size(); ++index) {
    become(node.outputs[index], std::move(results[index]));
    if (graph_.values[node.outputs[index]].name.empty()) {
      graph_.values[node.outputs[index]].name = graph_.values[node.inputs[0]].name;
    }
  }
  return true;
}

bool Rewriter::merge_with_twin(const Node& node) {
  std::string key = node.op + '/' + std::to_string(node.outputs.size());
  for (const ValueId input : node.inputs) {
    key += ',' + std::to_string(input);
  }
  key += ' ' + node.attributes.key();
  const auto [twin, is_first] = twins_.try_emplace(key, node.outputs);
  for (size_t index = 0; !is_first && index < node.outputs.size(); ++index) {
    replace(node.outputs[index], canonical(twin->second[index]));
  }
  return !is_first;
}

ValueId Rewriter::canonical(ValueId value) {
  if (value == kNoValue) {
    return value;
  }
  if (const auto replaced = replacements_.find(value); replaced != replacements_.end()) {
    value = replaced->second;
  }
  // Small 16-bit weights are merged too: the number of a matrix's readers decides what folds into
  // it.
  if (const QTensor* weight = graph_.values[value].weight.get();
      weight != nullptr && weight->format().is_plain() &&
      bytes_of(DType::kFloat32, weight->shape()) <= kMergedConstantBytes) {
    widen(value);
  }
  const Tensor& constant = graph_.values[value].constant;
  if (constant && constant.bytes() <= kMergedConstantBytes) {
    return twins_.try_emplace(Attributes{{"", constant}}.key(), std::vector{value})
        .first->second.front();
  }
  return value;
}

void Rewriter::replace(ValueId value, ValueId replacement) {
  replacements_[value] = replacement;
  uses_.resize(graph_.values.size());
  uses_[replacement] += uses_[value];
  if (graph_.values[replacement].name.empty()) {
    graph_.values[replacement].name = graph_.values[value].name;
  }
}

void Rewriter::note_carriers(ValueId value) {
  for (int axis = 0; axis < rank(value); ++axis) {
    carriers_.try_emplace((*graph_.values[value].shape)[axis], value, axis);
  }
}

void Rewriter::index_new_nodes() {
  while (indexed_.size() < graph_.nodes.size()) {
    const Node& node = indexed_.emplace_back(graph_.nodes[indexed_.size()]);
    for (const ValueId output : node.outputs) {
      producers_[output] = &node;
      note_carriers(output);
    }
  }
}

const Node* Rewriter::producer(ValueId value, std::string_view op) {
  index_new_nodes();
  const auto found = producers_.find(value);
  const Node* earlier = found != producers_.end() ? found->second : nullptr;
  const Node* node = value == shown_->outputs.front() ? shown_ : earlier;
  return node != nullptr && (op.empty() || node->op == op) ? node : nullptr;
}

std::optional<std::pair<ValueId, int64_t>> Rewriter::carrier_of(const Dim& dim) {
  index_new_nodes();
  const auto found = carriers_.find(dim);
  return found == carriers_.end() ? std::nullopt : std::optional(found->second);
}

bool Rewriter::is_used_once(ValueId value) const {
  return value < std::ssize(uses_) && uses_[value] == 1;
}

ValueId Rewriter::compute(std::string op, std::vector<ValueId> inputs, Attributes attributes) {
  const Node node{std::move(op), "", std::move(inputs), {kNoValue}, std::move(attributes)};
  return constant(evaluated(node).front(), graph_.values[node.inputs[0]].name);
}

bool Rewriter::same_shape(ValueId a, ValueId b) const {
  return rank(a) >= 0 && graph_.values[a].shape == graph_.values[b].shape;
}

ValueId Rewriter::report(std::string pattern, const Node& node, std::string reason) {
  near_misses_.push_back({std::move(pattern),
                          node.name.empty() ? graph_.values[node.outputs[0]].name : node.name,
                          std::move(reason)});
  return kNoValue;
}

}  // namespace samebits
