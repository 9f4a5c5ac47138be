// LSTM, GRU and RNN as a Loop for each direction. Their weights then meet in plain products, which
// are quantized and fused like any other, and the input's product is taken for all steps at once.
#include <sstream>

#include "samebits/nodes/choice.h"
#include "samebits/nodes/control_flow.h"
#include "samebits/onnx/lift.h"

namespace samebits {

namespace {

enum Input : uint8_t {
  kSequence,
  kWeights,
  kRecurrence,
  kBias,
  kLengths,
  kHidden,
  kCell,
  kPeepholes
};
enum class Direction : uint8_t { kForward, kReverse, kBoth };

struct Kind {
  int64_t states;
  std::vector<std::string> activations;
};

Kind kind_of(const Node& node) {
  if (node.op == "LSTM") {
    return {2, {"Sigmoid", "Tanh", "Tanh"}};
  }
  return node.op == "GRU" ? Kind{1, {"Sigmoid", "Tanh"}} : Kind{1, {"Tanh"}};
}

std::vector<std::string> activations_of(const Node& node, int64_t direction) {
  std::vector<std::string> usual = kind_of(node).activations;
  std::istringstream words{std::string(node.attributes.text("activations", ""))};
  std::vector<std::string> named;
  for (std::string word; words >> word;) {
    if (word != "Sigmoid" && word != "Tanh" && word != "Relu") {
      throw ValueError("in ", node.label(), ", an activation is ", word,
                       "; it must be Sigmoid, Tanh or Relu");
    }
    named.push_back(word);
  }
  const int64_t first = direction * std::ssize(usual);
  if (!named.empty() && std::ssize(named) < first + std::ssize(usual)) {
    throw ValueError("in ", node.label(), ", each direction needs ", usual.size(), " activations");
  }
  std::copy_n(named.begin() + (named.empty() ? 0 : first), named.empty() ? 0 : usual.size(),
              usual.begin());
  return usual;
}

std::vector<ValueId> split(GraphBuilder& graph, ValueId x, int64_t parts) {
  return graph.emit({"Split", "", {x}, {}, {{"axis", int64_t{-1}}, {"num_outputs", parts}}}, parts);
}

ValueId row_of(GraphBuilder& graph, ValueId x, int64_t index) {
  return graph.emit("Gather", {x, integer_scalar(graph, index)});
}

ValueId permuted_to(GraphBuilder& graph, ValueId x, Ints order) {
  return graph.emit("Transpose", {x}, {{"perm", std::move(order)}});
}

// One step of one direction: the body of its Loop.
class Step {
 public:
  Step(const GraphBuilder& outer, const SourceNode& node, int64_t direction)
      : outer_(outer), node_(node), activations_(activations_of(node, direction)), graph_(*body_) {
    graph_.set_node_name(node.name);
  }

  // `projected` is the input's share of the gates, [steps, batch, gates * size], in running order.
  // `running` is bool [steps, batch, 1], if the sequences have lengths of their own.
  Node make_loop(ValueId count, const std::vector<ValueId>& initial, ValueId projected,
                 ValueId running, ValueId recurrence, ValueId bias, ValueId peepholes) {
    loop_inputs_ = {count, kNoValue};
    const ValueId time = add_body_input(*body_, ValueInfo::of_shape(DType::kInt64, {}), "time");
    const ValueId condition =
        add_body_input(*body_, ValueInfo::of_shape(DType::kBool, {}), "go_on");
    std::vector<ValueId> before;
    for (const ValueId state : initial) {
      before.push_back(capture(state));
    }
    const ValueId input = graph_.emit("Gather", {capture(projected), time});
    recurrence_ = capture(recurrence);
    bias_ = capture(bias);
    std::vector<ValueId> after =
        node_.op == "LSTM"
            ? lstm(input, before[0], before[1], capture(peepholes))
            : std::vector{node_.op == "GRU"
                              ? gru(input, before[0])
                              : activate(0, graph_.emit("Add", {input, recur(before[0])}))};
    after.push_back(after.front());
    if (running != kNoValue) {
      before.push_back(graph_.scalar(0));
      const ValueId runs = graph_.emit("Gather", {capture(running), time});
      for (size_t index = 0; index < after.size(); ++index) {
        after[index] = graph_.emit("Where", {runs, after[index], before[index]});
      }
    }
    body_->outputs.push_back({"", condition, {}});
    for (const ValueId value : after) {
      body_->outputs.push_back({"", value, {}});
    }
    return {
        "Loop", node_.name, loop_inputs_, {}, {{"carried", static_cast<int64_t>(initial.size())}},
        {body_}};
  }

 private:
  ValueId capture(ValueId value) {
    if (value == kNoValue) {
      return value;
    }
    loop_inputs_.push_back(value);
    return add_body_input(*body_, sizes_.inward(outer_[value]), outer_[value].name);
  }

  ValueId activate(size_t which, ValueId x) {
    if (const auto* limit = node_.attributes.find_as<float>("clip");
        limit != nullptr && which < 2) {
      x = graph_.emit("Min",
                      {graph_.emit("Max", {x, graph_.scalar(-*limit)}), graph_.scalar(*limit)});
    }
    return graph_.emit(activations_[which], {x});
  }

  ValueId recur(ValueId hidden) {
    return add_if_given(graph_, graph_.emit("MatMul", {hidden, recurrence_}), bias_);
  }
  ValueId times(ValueId a, ValueId b) { return graph_.emit("Mul", {a, b}); }
  ValueId one_minus(ValueId x) { return graph_.emit("Sub", {graph_.scalar(1), x}); }

  std::vector<ValueId> lstm(ValueId input, ValueId hidden, ValueId cell, ValueId peepholes) {
    enum Gate : uint8_t { kIn, kOut, kForget, kCandidate };
    const std::vector<ValueId> gates = split(graph_, graph_.emit("Add", {recur(hidden), input}), 4);
    const auto open = [&](Gate gate, ValueId seen) {
      const ValueId peep =
          peepholes == kNoValue ? kNoValue : times(split(graph_, peepholes, 3)[gate], seen);
      return activate(0, add_if_given(graph_, gates[gate], peep));
    };
    const ValueId in = open(kIn, cell);
    const ValueId forget =
        node_.attributes.integer("input_forget", 0) != 0 ? one_minus(in) : open(kForget, cell);
    const ValueId next =
        graph_.emit("Add", {times(forget, cell), times(in, activate(1, gates[kCandidate]))});
    return {graph_.emit("Mul", {open(kOut, next), activate(2, next)}), next};
  }

  ValueId gru(ValueId input, ValueId hidden) {
    enum Gate : uint8_t { kUpdate, kReset, kCandidate };
    const bool resets_last = node_.attributes.integer("linear_before_reset", 0) != 0;
    const std::vector<ValueId> inputs = split(graph_, input, 3);
    const std::vector<ValueId> together = split(graph_, recur(hidden), 3);
    const auto share = [&](Gate gate, ValueId state) {
      if (resets_last) {
        return together[gate];
      }
      const ValueId product = graph_.emit("MatMul", {state, split(graph_, recurrence_, 3)[gate]});
      return add_if_given(graph_, product,
                          bias_ == kNoValue ? kNoValue : split(graph_, bias_, 3)[gate]);
    };
    const ValueId update =
        activate(0, graph_.emit("Add", {share(kUpdate, hidden), inputs[kUpdate]}));
    const ValueId reset = activate(0, graph_.emit("Add", {share(kReset, hidden), inputs[kReset]}));
    const ValueId past = resets_last ? times(reset, share(kCandidate, hidden))
                                     : share(kCandidate, times(reset, hidden));
    const ValueId candidate = activate(1, graph_.emit("Add", {past, inputs[kCandidate]}));
    return graph_.emit("Add", {times(one_minus(update), candidate), times(update, hidden)});
  }

  const GraphBuilder& outer_;
  const SourceNode& node_;
  std::vector<std::string> activations_;
  std::shared_ptr<Graph> body_ = std::make_shared<Graph>();
  GraphBuilder graph_;
  SizeNames sizes_;
  std::vector<ValueId> loop_inputs_;
  ValueId recurrence_ = kNoValue;
  ValueId bias_ = kNoValue;
};

// Returns the last states, and then the hidden state of each step. `node` has time before batch.
std::vector<ValueId> run_direction(GraphBuilder& graph, const SourceNode& node, int64_t direction,
                                   bool is_reversed) {
  const auto own = [&](Input input) {
    return node.input(input) == kNoValue ? kNoValue : row_of(graph, node.input(input), direction);
  };
  const auto in_order = [&](ValueId x) {
    if (!is_reversed || x == kNoValue) {
      return x;
    }
    const ValueId back = graph.integers({-1});
    const ValueId reversed =
        graph.emit("Slice", {x, back, graph.integers({INT64_MIN}), graph.integers({0}), back});
    return reshape_to(graph, reversed, {graph.emit("Shape", {x})});  // which keeps its sizes known
  };
  const ValueId x = node.input(kSequence);
  const ValueId count = graph.emit("Squeeze", {size_of_axis(graph, x, 0)});
  const std::vector<ValueId> biases =
      node.input(kBias) == kNoValue ? std::vector{kNoValue, kNoValue} : split(graph, own(kBias), 2);
  const ValueId projected = add_if_given(
      graph, graph.emit("MatMul", {x, permuted_to(graph, own(kWeights), {1, 0})}), biases[0]);
  ValueId running = kNoValue;
  if (node.input(kLengths) != kNoValue) {
    const ValueId times =
        graph.emit("Range", {integer_scalar(graph, 0), count, integer_scalar(graph, 1)});
    const ValueId lengths = cast_to(graph, node.input(kLengths), DType::kInt64);
    running = graph.emit("Less", {graph.emit("Unsqueeze", {times, graph.integers({1, 2})}),
                                  graph.emit("Unsqueeze", {lengths, graph.integers({1})})});
  }
  // Given states are brought to this shape too, so that no step can change theirs.
  const ValueId shape = join_lists(
      graph, {size_of_axis(graph, x, 1), size_of_axis(graph, node.input(kRecurrence), 2)});
  std::vector<ValueId> states;
  for (int64_t index = 0; index < kind_of(node).states; ++index) {
    const ValueId given = own(index == 0 ? kHidden : kCell);
    states.push_back(given == kNoValue ? graph.emit("ConstantOfShape", {shape})
                                       : reshape_to(graph, given, {shape}));
  }
  if (running != kNoValue) {
    running =
        reshape_to(graph, running,
                   {size_of_axis(graph, x, 0), size_of_axis(graph, x, 1), graph.integers({1})});
  }
  const ValueId ordered = in_order(projected);
  running = in_order(running);
  const ValueId recurrence = permuted_to(graph, own(kRecurrence), {1, 0});
  const ValueId peepholes = own(kPeepholes);
  std::vector<ValueId> results =
      graph.emit(Step(graph, node, direction)
                     .make_loop(count, states, ordered, running, recurrence, biases[1], peepholes),
                 states.size() + 1);
  results.back() = in_order(results.back());
  return results;
}

}  // namespace

std::vector<ValueId> lift_recurrent(GraphBuilder& graph, const SourceNode& node) {
  const auto direction =
      choice_of<Direction>(node, "direction", {"forward", "reverse", "bidirectional"});
  const bool is_batch_first = node.attributes.integer("layout", 0) != 0;
  SourceNode by_time = node;
  for (const Input input : {kSequence, kHidden, kCell}) {
    if (is_batch_first && node.input(input) != kNoValue) {
      by_time.inputs[input] = permuted_to(graph, node.input(input), {1, 0, 2});
    }
  }
  std::vector<std::vector<ValueId>> directions{
      run_direction(graph, by_time, 0, direction == Direction::kReverse)};
  if (direction == Direction::kBoth) {
    directions.push_back(run_direction(graph, by_time, 1, true));
  }
  const auto joined = [&](size_t index, int64_t axis) {
    std::vector<ValueId> parts;
    for (const std::vector<ValueId>& results : directions) {
      parts.push_back(graph.emit("Unsqueeze", {results[index], graph.integers({axis})}));
    }
    return graph.emit("Concat", parts, {{"axis", axis}});
  };
  const size_t states = directions[0].size() - 1;
  const ValueId steps = joined(states, 1);
  std::vector<ValueId> outputs{is_batch_first ? permuted_to(graph, steps, {2, 0, 1, 3}) : steps};
  for (size_t index = 0; index < states; ++index) {
    outputs.push_back(joined(index, is_batch_first ? 1 : 0));
  }
  return outputs;
}

}  // namespace samebits
