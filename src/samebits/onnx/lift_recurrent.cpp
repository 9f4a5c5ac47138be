// LSTM, GRU and RNN as a Loop for each direction. Their weights then meet in plain products, which
// are quantized and fused like any other, and the input's product is taken for all steps at once.
#include <algorithm>

#include "samebits/nodes/control_flow.h"
#include "samebits/nodes/rules.h"
#include "samebits/onnx/lift_formula.h"

namespace samebits::lifts {

namespace {

enum Input : uint8_t { kX, kWeights, kRecurrence, kBias, kLengths, kHidden, kCell, kPeepholes };
enum class Direction : uint8_t { kForward, kReverse, kBoth };

// ONNX Runtime takes the names in any case, and some converters write them in lower case.
std::string activation_named(const Source& node, const std::string& word) {
  const auto same_letter = [](char a, char b) { return (a | ' ') == (b | ' '); };
  for (const std::string_view name : {"Sigmoid", "Tanh", "Relu"}) {
    if (std::ranges::equal(word, name, same_letter)) {
      return std::string(name);
    }
  }
  throw ValueError("in ", node.label(), ", an activation is ", word,
                   "; it must be Sigmoid, Tanh or Relu");
}

// First the gates' activation, unless it is an RNN, which has no gates. An LSTM's last is its
// cell's.
std::vector<std::string> activations_of(const Source& node, int64_t direction) {
  std::vector<std::string> usual(node.op == "LSTM" ? 3 : node.op == "GRU" ? 2 : 1, "Tanh");
  usual[0] = node.op == "RNN" ? "Tanh" : "Sigmoid";
  const auto* given = node.attributes.find_as<Texts>("activations");
  Texts named = given != nullptr ? *given : Texts();
  for (std::string& word : named) {
    word = activation_named(node, word);
  }
  const int64_t count = std::ssize(usual);
  node.require(named.empty() || std::ssize(named) >= (direction + 1) * count,
               "each direction needs ", count, " activations");
  return named.empty() ? usual : std::vector(named.begin() + direction * count, named.end());
}

// Equal parts of the last axis, which are all left out if x is.
Exprs split(Expr x, int64_t parts) {
  const Node node{"Split", "", {x.id}, {}, {{"axis", -1}, {"num_outputs", parts}}};
  return x ? exprs_of(*x.graph, x.graph->emit(node, parts)) : Exprs(parts);
}

// One step of one direction: the body of its Loop.
class Step {
 public:
  Step(const Source& node, int64_t direction)
      : node_(node), activations_(activations_of(node, direction)), graph_(*body_) {
    graph_.set_node_name(node.name);
  }

  // `projected` is the input's share of the gates, [steps, batch, gates * size], in running order.
  // `running` is bool [steps, batch, 1], if the sequences have lengths of their own.
  Node make_loop(Expr count, const Exprs& initial, Expr projected, Expr running, Expr recurrence,
                 Expr bias, Expr peepholes) {
    loop_inputs_ = {count.id, kNoValue};
    const Expr time = add_input(ValueInfo::of_shape(DType::kInt64, {}), "time");
    const Expr condition = add_input(ValueInfo::of_shape(DType::kBool, {}), "go_on");
    Exprs before;
    for (const Expr state : initial) {
      before.push_back(capture(state));
    }
    const Expr input = emit("Gather", {capture(projected), time});
    recurrence_ = capture(recurrence);
    bias_ = capture(bias);
    Exprs after = node_.op == "LSTM"  ? lstm(input, before[0], before[1], capture(peepholes))
                  : node_.op == "GRU" ? Exprs{gru(input, before[0])}
                                      : Exprs{activate(0, input + recur(before[0]))};
    after.push_back(after.front());
    if (running) {
      before.push_back({&graph_, graph_.scalar(0)});
      const Expr runs = emit("Gather", {capture(running), time});
      for (size_t index = 0; index < after.size(); ++index) {
        after[index] = emit("Where", {runs, after[index], before[index]});
      }
    }
    body_->outputs.push_back({"", condition.id, {}});
    for (const Expr value : after) {
      body_->outputs.push_back({"", value.id, {}});
    }
    return {"Loop", node_.name, loop_inputs_, {}, {{"carried", std::ssize(initial)}}, {body_}};
  }

 private:
  Expr add_input(const ValueInfo& info, const std::string& name) {
    return {&graph_, add_body_input(*body_, info, name)};
  }

  // The body's value for one of the outer graph.
  Expr capture(Expr outer) {
    if (!outer) {
      return {};
    }
    loop_inputs_.push_back(outer.id);
    return add_input(sizes_.inward((*outer.graph)[outer.id]), outer->name);
  }

  Expr activate(size_t which, Expr x) const {
    const auto* limit = node_.attributes.find_as<float>("clip");
    return emit(activations_[which],
                {limit != nullptr && which < 2 ? clamped(x, -*limit, *limit) : x});
  }

  Expr recur(Expr hidden) const {
    return add_if_given(emit("MatMul", {hidden, recurrence_}), bias_);
  }

  Exprs lstm(Expr input, Expr hidden, Expr cell, Expr peepholes) const {
    enum Gate : uint8_t { kIn, kOut, kForget, kCandidate };
    const Exprs gates = split(recur(hidden) + input, 4);
    const auto open = [&](Gate gate, Expr seen) {
      return activate(0, peepholes ? gates[gate] + split(peepholes, 3)[gate] * seen : gates[gate]);
    };
    const Expr in = open(kIn, cell);
    const Expr kept = (node_.flag("input_forget") ? 1.0F - in : open(kForget, cell)) * cell;
    const Expr next = kept + in * activate(1, gates[kCandidate]);
    const Expr out = open(kOut, next);
    return {out * activate(2, next), next};
  }

  Expr gru(Expr input, Expr hidden) const {
    enum Gate : uint8_t { kUpdate, kReset, kCandidate };
    const bool resets_last = node_.flag("linear_before_reset");
    const Exprs inputs = split(input, 3);
    const Exprs together = split(recur(hidden), 3);
    const auto share = [&](Gate gate, Expr state) {
      if (resets_last) {
        return together[gate];
      }
      const Expr product = emit("MatMul", {state, split(recurrence_, 3)[gate]});
      return add_if_given(product, split(bias_, 3)[gate]);
    };
    const Expr update = activate(0, share(kUpdate, hidden) + inputs[kUpdate]);
    const Expr reset = activate(0, share(kReset, hidden) + inputs[kReset]);
    const Expr past =
        resets_last ? reset * share(kCandidate, hidden) : share(kCandidate, reset * hidden);
    const Expr candidate = activate(1, past + inputs[kCandidate]);
    const Expr fresh = (1.0F - update) * candidate;
    return fresh + update * hidden;
  }

  const Source& node_;
  std::vector<std::string> activations_;
  std::shared_ptr<Graph> body_ = std::make_shared<Graph>();
  GraphBuilder graph_;
  SizeNames sizes_;
  std::vector<ValueId> loop_inputs_;
  Expr recurrence_;
  Expr bias_;
};

// Returns the last states, and then the hidden state of each step. `node` has time before batch.
Exprs run_direction(const Source& node, int64_t direction, bool is_reversed) {
  const auto own = [&](Input input) { return row_of(node[input], direction); };
  const auto in_order = [&](Expr x) { return is_reversed && x ? backwards(x) : x; };
  const Expr x = node[kX];
  const Expr count = emit("Squeeze", {size_of_axis(x, 0)});
  const Exprs biases = split(own(kBias), 2);
  const Expr projected =
      add_if_given(emit("MatMul", {x, transposed(own(kWeights), {1, 0})}), biases[0]);
  Expr running;
  if (node[kLengths]) {
    const Expr times = emit("Range", {0, count, 1});
    const Expr lengths = cast_to(node[kLengths], DType::kInt64);
    running = emit("Less", {unsqueezed(times, {1, 2}), unsqueezed(lengths, {1})});
  }
  // Given states are brought to this shape too, so that no step can change theirs.
  const Expr shape = join_lists({size_of_axis(x, 1), size_of_axis(node[kRecurrence], 2)});
  const auto state = [&](Expr given) {
    return given ? reshape_to(given, {shape}) : emit("ConstantOfShape", {shape});
  };
  Exprs states{state(own(kHidden))};
  if (node.op == "LSTM") {
    states.push_back(state(own(kCell)));
  }
  running =
      running ? reshape_to(running, {size_of_axis(x, 0), size_of_axis(x, 1), Ints{1}}) : running;
  const Expr ordered = in_order(projected);
  running = in_order(running);
  const Expr recurrence = transposed(own(kRecurrence), {1, 0});
  const Expr peepholes = own(kPeepholes);
  const Node loop =
      Step(node, direction)
          .make_loop(count, states, ordered, running, recurrence, biases[1], peepholes);
  Exprs results = exprs_of(*node.graph, node.graph->emit(loop, states.size() + 1));
  results.back() = in_order(results.back());
  return results;
}

}  // namespace

Exprs lift_recurrent(const Source& node) {
  const auto direction =
      choice_of<Direction>(node, "direction", {"forward", "reverse", "bidirectional"});
  const bool is_batch_first = node.flag("layout");
  Source by_time = node;
  for (const Input input : {kX, kHidden, kCell}) {
    if (is_batch_first && node[input]) {
      by_time.operands[input] = transposed(node[input], {1, 0, 2});
    }
  }
  std::vector<Exprs> directions{run_direction(by_time, 0, direction == Direction::kReverse)};
  if (direction == Direction::kBoth) {
    directions.push_back(run_direction(by_time, 1, true));
  }
  const auto joined = [&](size_t index, int64_t axis) {
    Operands parts;
    for (const Exprs& results : directions) {
      parts.emplace_back(unsqueezed(results[index], {axis}));
    }
    return emit("Concat", parts, {{"axis", axis}});
  };
  const size_t states = directions[0].size() - 1;
  const Expr steps = joined(states, 1);
  Exprs outputs{is_batch_first ? transposed(steps, {2, 0, 1, 3}) : steps};
  for (size_t index = 0; index < states; ++index) {
    outputs.push_back(joined(index, is_batch_first ? 1 : 0));
  }
  return outputs;
}

}  // namespace samebits::lifts
