#include "samebits/runtime/plan.h"

#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "samebits/runtime/arena_layout.h"

namespace samebits {

namespace {

// Larger results are computed in every run, so that cached plans stay small.
constexpr int64_t kLargestKnownBytes = 8192;

std::optional<Shape> concrete_shape(const ValueInfo& info) {
  return info.shape ? concrete(*info.shape) : std::nullopt;
}

class Planner {
 public:
  Planner(const Context& context, const Graph& graph) : context_(context), graph_(graph) {}

  Plan make(std::span<const Shape> shapes) {
    for (size_t index = 0; index < shapes.size(); ++index) {
      const ValueId input = graph_.inputs[index].value;
      infos_[input] = ValueInfo::of_shape(graph_.values[input].dtype, shapes[index]);
    }
    for (size_t index = 0; index < graph_.nodes.size(); ++index) {
      add_node(index);
    }
    plan_.chains = find_chains(context_.kernels, graph_, plan_, shapes);
    place_outputs();
    return std::move(plan_);
  }

 private:
  const ValueInfo* info(ValueId id) const {
    if (id == kNoValue) {
      return nullptr;
    }
    const auto found = infos_.find(id);
    return found != infos_.end() ? &found->second : &graph_.values[id];
  }

  // The node's outputs, if they follow from constants and the model's input shapes; else nothing.
  std::vector<Tensor> precompute(const Node& node, std::span<const ValueInfo* const> inputs,
                                 const std::vector<ValueInfo>& outputs) const {
    if (const Tensor known = outputs.size() == 1 ? tensor_from_elements(outputs[0]) : Tensor()) {
      return {known};
    }
    const auto is_known = [](const ValueInfo* input) {
      return input == nullptr || input->constant;
    };
    const auto is_small = [](const ValueInfo& output) {
      const std::optional<Shape> shape = concrete_shape(output);
      return shape && bytes_of(output.dtype, *shape) <= kLargestKnownBytes;
    };
    if (operator_of(node).prepare == nullptr && !operator_of(node).is_random &&
        node.bodies.empty() && std::ranges::all_of(inputs, is_known) &&
        std::ranges::all_of(outputs, is_small)) {
      return evaluate(context_, node, inputs);
    }
    return {};
  }

  void add_node(size_t index) {
    const Node& node = graph_.nodes[index];
    std::vector<const ValueInfo*> inputs;
    bool is_static = true;
    for (const ValueId input : node.inputs) {
      inputs.push_back(info(input));
      is_static = is_static && (input == kNoValue || !deferred_.contains(input));
    }
    std::vector<ValueInfo> outputs = infer_outputs(node, inputs);
    const std::vector<Tensor> known =
        is_static ? precompute(node, inputs, outputs) : std::vector<Tensor>();
    for (size_t i = 0; i < known.size(); ++i) {
      plan_.known.emplace_back(node.outputs[i], known[i]);
      infos_[node.outputs[i]] = ValueInfo::of_constant(known[i]);
    }
    if (!known.empty()) {
      return;
    }
    is_static = is_static && std::ranges::all_of(outputs, [](const ValueInfo& output) {
                  return concrete_shape(output).has_value();
                });
    Step& step = plan_.steps.emplace_back(Step{index, &operator_of(node), {}});
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (is_static) {
        step.outputs.push_back({outputs[i].dtype, *concrete_shape(outputs[i]), 0});
      } else {
        deferred_.insert(node.outputs[i]);
      }
      infos_[node.outputs[i]] = std::move(outputs[i]);
    }
  }

  void place_outputs() {
    const std::unordered_map<ValueId, size_t> last_use = find_last_uses(graph_, plan_);
    // A chain's last step has run on some rows before its first has read the others.
    std::vector<size_t> ends(plan_.steps.size() + 1);
    std::iota(ends.begin(), ends.end(), 0);
    for (const Chain& chain : plan_.chains) {
      std::fill(&ends[chain.first], &ends[chain.end], chain.end - 1);
    }
    std::vector<std::vector<const Placement*>> dying(plan_.steps.size() + 1);
    ArenaLayout arena;
    for (size_t time = 0; time < plan_.steps.size(); ++time) {
      Step& step = plan_.steps[time];
      for (size_t i = 0; !step.op->is_view() && i < step.outputs.size(); ++i) {
        Placement& output = step.outputs[i];
        output.offset = arena.take(bytes_of(output.dtype, output.shape));
        const size_t last = last_use.at(graph_.nodes[step.node].outputs[i]);
        dying[ends[last] == ends[time] ? last : ends[last]].push_back(&output);
      }
      for (const Placement* dead : dying[time]) {
        arena.give_back(dead->offset, bytes_of(dead->dtype, dead->shape));
      }
    }
    plan_.arena_bytes = arena.bytes();
  }

  const Context& context_;
  const Graph& graph_;
  std::unordered_map<ValueId, ValueInfo> infos_;
  // Values whose shapes are checked only when they run, as are those of all that follow from them.
  std::unordered_set<ValueId> deferred_;
  Plan plan_;
};

}  // namespace

Plan make_plan(const Context& context, const Graph& graph, std::span<const Shape> shapes) {
  return Planner(context, graph).make(shapes);
}

std::unordered_map<ValueId, Shape> planned_shapes(const Graph& graph, const Plan& plan,
                                                  std::span<const Shape> inputs) {
  std::unordered_map<ValueId, Shape> shapes;
  for (size_t index = 0; index < inputs.size(); ++index) {
    shapes[graph.inputs[index].value] = inputs[index];
  }
  for (const auto& [value, tensor] : plan.known) {
    shapes[value] = tensor.shape();
  }
  for (const Step& step : plan.steps) {
    const Node& node = graph.nodes[step.node];
    for (const ValueId input : node.inputs) {
      if (input != kNoValue && !shapes.contains(input)) {
        shapes[input] = concrete_shape(graph.values[input]).value_or(Shape());
      }
    }
    for (size_t index = 0; index < step.outputs.size(); ++index) {
      shapes[node.outputs[index]] = step.outputs[index].shape;
    }
  }
  return shapes;
}

std::unordered_map<ValueId, size_t> find_last_uses(const Graph& graph, const Plan& plan) {
  // A view's bytes belong to the value that it looks at.
  std::unordered_map<ValueId, ValueId> owners;
  const auto owner_of = [&](ValueId value) {
    const auto found = owners.find(value);
    return found == owners.end() ? value : found->second;
  };
  std::unordered_map<ValueId, size_t> last_use;
  for (size_t time = 0; time < plan.steps.size(); ++time) {
    const Node& node = graph.nodes[plan.steps[time].node];
    if (plan.steps[time].op->is_view()) {
      owners[node.outputs[0]] = owner_of(node.inputs[0]);
    }
    for (const auto* values : {&node.inputs, &node.outputs}) {
      for (const ValueId value : *values) {
        last_use[owner_of(value)] = time;
      }
    }
  }
  for (const Port& output : graph.outputs) {
    last_use[owner_of(output.value)] = plan.steps.size();
  }
  return last_use;
}

void run_unplaced(const Context& context, const Graph& graph, const Node& node,
                  const void* prepared, std::vector<Tensor>& values, uint64_t seed,
                  const std::vector<PagedSegment>* segments) {
  std::deque<ValueInfo> infos;
  std::vector<const ValueInfo*> inputs;
  for (const ValueId input : node.inputs) {
    if (input == kNoValue || !values[input] || graph.values[input].weight) {  // left out, or packed
      inputs.push_back(input == kNoValue ? nullptr : &graph.values[input]);
    } else {
      inputs.push_back(&infos.emplace_back(ValueInfo::of_constant(values[input])));
    }
  }
  std::vector<Tensor> results = evaluate(context, node, inputs, prepared, seed, segments);
  for (size_t index = 0; index < results.size(); ++index) {
    values[node.outputs[index]] = std::move(results[index]);
  }
}

}  // namespace samebits
