#include "samebits/runtime/flat_batch.h"

#include <numeric>
#include <set>

#include "samebits/nodes/linear.h"
#include "samebits/ops/attention/attention.h"
#include "samebits/ops/cast.h"
#include "samebits/runtime/session.h"

namespace samebits {

namespace {

constexpr int64_t kLongestProbe = int64_t{1} << 22;
// Primes, which no other axis of a model is likely to equal.
constexpr std::array<int64_t, 2> kTrialTokens{1009, 1013};

bool is_one_of(const Node& node, std::initializer_list<std::string_view> operators) {
  return std::ranges::count(operators, node.op) > 0;
}

// The part of the graph that makes the masks.
Graph masks_of(const Graph& graph) {
  Graph masks = graph;
  masks.outputs.clear();
  std::set<ValueId> seen;
  for (const Node& node : graph.nodes) {
    if (node.op == "Attention" && node.input(3) != kNoValue && seen.insert(node.input(3)).second) {
      masks.outputs.push_back({concat("mask ", seen.size()), node.input(3), {}});
    }
  }
  masks.remove_unused();
  return masks;
}

// The inputs of a step from `past` tokens on. Only the mask and the positions have elements that
// mean anything, and the caches have none at all.
Feeds probe_feeds(const Context& context, const Graph& graph, int64_t past, int64_t count) {
  Feeds feeds;
  for (const Port& port : graph.inputs) {
    const Value& value = graph.values[port.value];
    const int64_t length = port.name == "attention_mask" ? past + count : count;
    Tensor row = Tensor::filled(DType::kInt64, {1, length}, int64_t{1});
    if (port.name == "position_ids") {
      std::iota(row.data<int64_t>(), row.data<int64_t>() + count, past);
    }
    feeds[port.name] =
        port.name.starts_with("past")
            ? Tensor(value.dtype, {1, (*value.shape)[1].value(), past, (*value.shape)[3].value()},
                     nullptr)
            : cast(context.pool, row, value.dtype);
  }
  return feeds;
}

bool is_causal(const Tensor& mask, int64_t past, int64_t count, int64_t window) {
  const int64_t keys = past + count;
  const int rank = mask.rank();
  if (rank < 2 || mask.shape()[rank - 1] != keys || mask.shape()[rank - 2] != count) {
    return false;
  }
  for (int64_t index = 0; index < mask.count(); ++index) {
    const float added = mask.data<float>()[index];
    const int64_t distance = past + index / keys % count - index % keys;
    if (distance >= 0 && distance < window ? added != 0 : !(added < -kHidingMargin)) {
      return false;
    }
  }
  return true;
}

// The shapes of a paged graph's values for two numbers of tokens.
class TokenAxes {
 public:
  TokenAxes(const Context& context, const Graph& graph) : graph_(graph) {
    for (size_t trial = 0; trial < kTrialTokens.size(); ++trial) {
      const std::vector<Shape> inputs(graph.inputs.size(), {1, kTrialTokens[trial]});
      plan_ = make_plan(context, graph, inputs);
      shapes_[trial] = planned_shapes(graph, plan_, inputs);
      known_[trial].insert(plan_.known.begin(), plan_.known.end());
    }
    for (const Port& port : graph.inputs) {
      axes_[port.value] = 1;
    }
  }

  bool keeps_tokens_apart() {
    return std::ranges::all_of(plan_.steps,
                               [&](const Step& step) {
                                 const Node& node = graph_.nodes[step.node];
                                 return !step.outputs.empty() &&
                                        (makes_steady(node) ||
                                         (finds_token_axes(node) && leaves_tokens_apart(node)));
                               }) &&
           axes_[graph_.outputs.front().value] == 1;
  }

 private:
  const Shape& shape(ValueId value) const { return shapes_[0].at(value); }
  bool has_tokens(ValueId value) const { return axes_.contains(value); }

  // Whether the value is the same for any tokens.
  bool is_steady(ValueId value) const {
    if (value == kNoValue || graph_.values[value].is_fixed() || steady_.contains(value)) {
      return true;
    }
    return known_[0].contains(value) && known_[1].contains(value) &&
           shape(value) == shapes_[1].at(value) &&
           known_[0].at(value).same_bytes(known_[1].at(value));
  }

  bool makes_steady(const Node& node) {
    if (operator_of(node).is_random ||
        !std::ranges::all_of(node.inputs, [&](ValueId input) { return is_steady(input); })) {
      return false;
    }
    steady_.insert(node.outputs.begin(), node.outputs.end());
    return true;
  }

  // Notes each output's axis of tokens, which must be the only one that changes with their number.
  bool finds_token_axes(const Node& node) {
    return std::ranges::all_of(node.outputs, [&](ValueId output) {
      Shape other = shape(output);
      const auto axis = static_cast<int>(std::ranges::find(other, kTrialTokens[0]) - other.begin());
      if (axis == other.rank() || !shapes_[1].contains(output)) {
        return false;
      }
      other[axis] = kTrialTokens[1];
      axes_[output] = axis;
      return other == shapes_[1].at(output);
    });
  }

  // An operator that reduces, cuts or contracts the tokens has lost their axis by now. Of those
  // that keep it, these are known to leave each token where it is.
  bool leaves_tokens_apart(const Node& node) const {
    const Operator& op = operator_of(node);
    const bool takes_shape = op.is_view() || node.op == "Expand";
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      const ValueId input = node.inputs[index];
      const bool is_shape = takes_shape && index > 0 && known_[0].contains(input);
      if (!has_tokens(input) && !is_steady(input) && !is_shape) {
        return false;
      }
    }
    const ValueId x = node.input(0);
    if (op.is_elementwise || node.op == "Expand" || (op.selects && !has_tokens(x))) {
      return true;
    }
    if (!has_tokens(x)) {
      return is_one_of(node, {"MatMul", "Concat"});
    }
    const int axis = axes_.at(x);
    const bool is_before_last = axis < shape(x).rank() - 1;
    const auto own_axis = [&](int64_t usual) {
      return normalize_axis(node.attributes.integer("axis", usual), shape(x).rank());
    };
    if (op.is_view()) {
      return shape(x).count(0, axis) == shape(node.outputs[0]).count(0, axes_.at(node.outputs[0]));
    }
    if (op.per_token == PerToken::kNorm || is_one_of(node, {"Softmax", "LogSoftmax", "TopK"})) {
      return own_axis(-1) > axis;
    }
    if (op.per_token == PerToken::kLinear) {
      return is_before_last && !mixes_rows(node);
    }
    if (node.op == "Slice") {
      const Tensor steps =
          node.input(4) == kNoValue ? Tensor::of(Ints{1}) : graph_.values[node.input(4)].constant;
      return steps.count() == 1 && steps.integer_at(0) > 0;
    }
    return is_one_of(node, {"Transpose", "Split", "Concat", "MatMul", "ReduceMean", "ReduceSum",
                            "ReduceMax", "QuantizeLinear", "DequantizeLinear", "IsLongContext"}) ||
           (is_one_of(node, {"PagedAttention", "Rotary", "RoundTiles", "Experts"}) &&
            is_before_last) ||
           (node.op == "Gather" && own_axis(0) != axis);
  }

  const Graph& graph_;
  Plan plan_;
  std::array<std::unordered_map<ValueId, Shape>, 2> shapes_;
  std::array<std::unordered_map<ValueId, Tensor>, 2> known_;
  std::unordered_map<ValueId, int> axes_;
  std::set<ValueId> steady_;
};

}  // namespace

bool reads_elements(const Graph& graph, std::string_view prefix) {
  std::set<ValueId> inputs;
  for (const Port& port : graph.inputs) {
    if (port.name.starts_with(prefix)) {
      inputs.insert(port.value);
    }
  }
  const auto is_input = [&](ValueId value) { return inputs.contains(value); };
  return std::ranges::any_of(graph.outputs, is_input, &Port::value) ||
         std::ranges::any_of(graph.nodes, [&](const Node& node) {
           return node.op != "Shape" && std::ranges::any_of(node.inputs, is_input);
         });
}

Windows find_windows(const Context& context, const Graph& graph, int64_t longest) {
  Graph masks = masks_of(graph);
  const std::vector<Port> ports = masks.outputs;
  if (ports.empty() || reads_elements(masks, "past") || reads_elements(masks, "input_ids")) {
    return {};
  }
  // A few probes cannot tell a window from one with exceptions, but its operators can.
  const bool may_slide = std::ranges::all_of(masks.nodes, [](const Node& node) {
    return is_one_of(node, {"Shape", "Range", "Add", "Sub", "Squeeze", "Unsqueeze", "Reshape",
                            "Cast", "Concat", "Gather", "LessOrEqual", "Greater", "And", "Where"});
  });
  Session session(std::move(masks), context);
  const auto run = [&](int64_t past, int64_t count) {
    return session.run({}, probe_feeds(context, session.graph(), past, count));
  };
  const int64_t last = std::min(longest, kLongestProbe);
  const int64_t few = std::min<int64_t>(last, 5);
  // Each is a number of earlier tokens, and of new ones.
  std::set<std::pair<int64_t, int64_t>> probes{{0, few}, {last - few, few}, {last - 1, 1}};
  Windows windows;
  for (size_t index = 0; const Tensor& mask : run(last - 1, 1)) {
    const int64_t seen =
        std::count(mask.data<float>(), mask.data<float>() + std::min(mask.count(), last), 0.0F);
    windows[ports[index++].value] =
        may_slide && seen < last ? std::max<int64_t>(seen, 1) : INT64_MAX;
    probes.emplace(std::clamp<int64_t>(seen - 2, 0, last - few), few);
  }
  for (const auto& [past, count] : probes) {
    for (size_t index = 0; const Tensor& mask : run(past, count)) {
      if (!is_causal(mask, past, count, windows[ports[index++].value])) {
        return {};
      }
    }
  }
  return windows;
}

bool treats_tokens_apart(const Context& context, const Graph& graph) {
  const auto is_per_token = [](const Port& port) {
    return port.name == "input_ids" || port.name == "position_ids";
  };
  return std::ranges::all_of(graph.inputs, is_per_token) &&
         TokenAxes(context, graph).keeps_tokens_apart();
}

}  // namespace samebits
