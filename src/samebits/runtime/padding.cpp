#include "samebits/runtime/padding.h"

#include <cstring>

#include "samebits/nodes/attention.h"

namespace samebits {

namespace {

bool is_real(const Tensor& mask, int64_t index) {
  return mask.dtype() == DType::kFloat32 ? mask.data<float>()[index] != 0
                                         : mask.integer_at(index) != 0;
}

bool is_zero_index(const Tensor& index) {
  return index && index.count() == 1 && index.integer_at(0) == 0;
}

// From each sample's first real token to its last. A sample with none keeps its padding.
std::vector<TokenSpan> real_spans(const Tensor& mask, bool starts_at_zero) {
  const int64_t width = mask.shape()[1];
  std::vector<TokenSpan> spans;
  for (int64_t sample = 0; sample < mask.shape()[0]; ++sample) {
    int64_t first = 0;
    int64_t end = width;
    while (end > 0 && !is_real(mask, sample * width + end - 1)) {
      --end;
    }
    while (!starts_at_zero && first < end && !is_real(mask, sample * width + first)) {
      ++first;
    }
    spans.push_back({first, end > 0 ? end - first : width});
  }
  return spans;
}

}  // namespace

std::optional<size_t> find_padding_mask(const Graph& graph) {
  for (size_t index = 0; index < graph.inputs.size(); ++index) {
    const Value& value = graph.values[graph.inputs[index].value];
    if (graph.inputs[index].name == "attention_mask" && value.shape && value.shape->size() == 2 &&
        (value.dtype == DType::kFloat32 || !is_floating(value.dtype))) {
      return index;
    }
  }
  return std::nullopt;
}

PaddingPlan::PaddingPlan(const Graph& graph, const Plan& plan, std::span<const Shape> inputs,
                         size_t mask)
    : graph_(graph),
      mask_(graph.inputs[mask].value),
      batch_(inputs[mask]),
      shapes_(planned_shapes(graph, plan, inputs)),
      states_(graph.values.size()) {
  for (const Step& step : plan.steps) {
    const Node& node = graph.nodes[step.node];
    packed_inputs_.push_back(step.outputs.empty() ? std::vector<ValueId>() : token_inputs(node));
    const State state = state_after(node, packed_inputs_.back());
    reads_first_position_ |= node.op == "Gather" && ignores_padding(node);
    for (const ValueId output : node.outputs) {
      states_[output] = state;
    }
    if (!is_packed(node.outputs[0])) {
      packed_inputs_.back().clear();
    }
  }
}

bool PaddingPlan::is_packed(ValueId value) const {
  return value != kNoValue &&
         (states_[value] == State::kPacked || states_[value] == State::kMasked);
}

bool PaddingPlan::is_by_position(ValueId value) const {
  const Shape& shape = shapes_.at(value);
  return tokens().axes_of(value) == 0 && shape.rank() == 4 &&
         shape.slice(0, 3) == Shape{1, batch_[1], 1};
}

std::vector<ValueId> PaddingPlan::token_inputs(const Node& node) const {
  const PerToken kind = operator_of(node).per_token;
  if (kind != PerToken::kAttention && kind != PerToken::kRotary) {
    return tokens().inputs_of(node);
  }
  const std::vector<ValueId> inputs{node.inputs[0], node.inputs[1], node.inputs[2]};
  const auto is_of_batch = [&](ValueId value) { return shapes_.at(value).slice(0, 2) == batch_; };
  const auto fits = [&](ValueId value) {
    return is_of_batch(value) || (kind == PerToken::kRotary && is_by_position(value));
  };
  return std::ranges::all_of(inputs, fits) && is_of_batch(node.outputs[0]) ? inputs
                                                                           : std::vector<ValueId>();
}

bool PaddingPlan::keeps_whole(const Plan& plan, const Chain& chain) const {
  const auto kind_of = [&](const Step& step) {
    const ValueId output = graph_.nodes[step.node].outputs[0];
    return is_packed(output) ? State::kPacked : states_[output];
  };
  const State kind = kind_of(plan.steps[chain.first]);
  return kind != State::kSeesPadding && chain.slices == 0 &&
         std::all_of(&plan.steps[chain.first], &plan.steps[chain.end - 1] + 1,
                     [&](const Step& step) { return kind_of(step) == kind; });
}

// The ways in which a graph pools: it takes the first token, attends with one query, or sums masked
// tokens.
bool PaddingPlan::ignores_padding(const Node& node) const {
  if (node.op == "Attention") {
    const auto is_of_batch = [&](ValueId x) { return shapes_.at(x).slice(0, 2) == batch_; };
    return node.input(3) != kNoValue && !is_packed(node.input(3)) && !is_packed(node.input(0)) &&
           shapes_.at(node.outputs[0]).slice(0, 2) == Shape{batch_[0], 1} &&
           is_of_batch(node.input(1)) && is_of_batch(node.input(2));
  }
  if (node.op == "Gather" && is_packed(node.inputs[0]) && !is_packed(node.inputs[1])) {
    const Shape& shape = shapes_.at(node.inputs[0]);
    return shape.rank() > 1 && shape.slice(0, 2) == batch_ &&
           normalize_axis(node.attributes.integer("axis", 0), shape.rank()) == 1 &&
           is_zero_index(graph_.values[node.inputs[1]].constant);
  }
  return node.op == "ReduceSum" && states_[node.inputs[0]] == State::kMasked &&
         !is_packed(node.input(1));
}

PaddingPlan::State PaddingPlan::state_after(const Node& node,
                                            const std::vector<ValueId>& tokens) const {
  const PerToken kind = operator_of(node).per_token;
  bool takes_packed = false;
  for (size_t index = 0; index < node.inputs.size(); ++index) {
    const ValueId input = node.inputs[index];
    if (input == kNoValue || states_[input] == State::kWhole) {
      continue;
    }
    takes_packed = true;
    const bool as_tokens =
        std::ranges::count(tokens, input) > 0 && (kind != PerToken::kAttention || index < 3);
    if (states_[input] == State::kSeesPadding || !(as_tokens || ignores_padding(node))) {
      return State::kSeesPadding;
    }
  }
  // Packing starts at the costly operators, which leaves the mask's own arithmetic whole.
  if (tokens.empty() ||
      !(takes_packed || kind == PerToken::kLinear || kind == PerToken::kAttention)) {
    return State::kWhole;
  }
  const bool may_mask = node.op == "Mul" && tokens.size() == 2 &&
                        is_packed(tokens[0]) != is_packed(tokens[1]) &&
                        graph_.values[tokens[0]].dtype == DType::kFloat32;
  return may_mask ? State::kMasked : State::kPacked;
}

bool PaddingPlan::allows(std::span<const ValueId> outputs, bool may_zero) const {
  return std::ranges::none_of(outputs, [&](ValueId output) {
    return states_[output] == State::kSeesPadding ||
           (is_packed(output) && !(may_zero && has_token_axis(output)));
  });
}

// Whether axis 1 runs over the tokens. Equal sizes do not prove that: a batch may have 384 tokens
// and vectors of 384.
bool PaddingPlan::has_token_axis(ValueId output) const {
  const std::optional<Dims>& dims = graph_.values[output].shape;
  const Dims& mask = *graph_.values[mask_].shape;
  if (!dims || dims->size() < 2) {
    return false;
  }
  if (!mask[1].is_constant() && (*dims)[1] == mask[1]) {
    return true;
  }
  return is_packed(output) && batch_[1] > 1 && shapes_.at(output).slice(0, 2) == batch_ &&
         (mask[1].is_constant() || !(*dims)[1].is_constant());
}

void PaddingPlan::zero_padding(ValueId output, std::span<const Tensor> values,
                               Tensor& result) const {
  const Tensor& mask = values[mask_];
  if (!has_token_axis(output) || result.shape().slice(0, 2) != batch_ || result.count() == 0) {
    return;
  }
  const int64_t bytes = result.bytes() / mask.count();
  for (int64_t token = 0; token < mask.count(); ++token) {
    if (!is_real(mask, token)) {
      std::memset(result.data() + token * bytes, 0, bytes);
    }
  }
}

PackedRun::PackedRun(const PaddingPlan& plan, std::vector<Tensor>& values)
    : plan_(plan),
      spans_(real_spans(values[plan.mask_], plan.reads_first_position_)),
      values_(values) {
  for (const TokenSpan span : spans_) {
    tokens_ += span.count;
  }
}

Shape PackedRun::packed_shape(ValueId value) const {
  return with_rows(plan_.shapes_.at(value),
                   plan_.is_by_position(value) ? 2 : plan_.tokens().axes_of(value), tokens_);
}

const Tensor& PackedRun::packed(ValueId value) {
  Tensor& tensor = packed_[value];
  if (!tensor) {
    const Tensor& whole = values_[value];
    tensor = Tensor(whole.dtype(), packed_shape(value));
    const int64_t bytes = tensor.bytes() / tokens_;
    const int64_t stride = plan_.is_by_position(value) ? 0 : plan_.batch_[1] * bytes;
    const std::byte* from = whole.data();
    std::byte* to = tensor.data();
    for (const auto [first, count] : spans_) {
      to = std::copy_n(from + first * bytes, count * bytes, to);
      from += stride;
    }
  }
  return tensor;
}

Tensor PackedRun::unpack(ValueId value) const {
  if (!plan_.is_packed(value)) {
    return {};
  }
  const Tensor& tensor = packed_.at(value);
  Tensor whole(tensor.dtype(), plan_.shapes_.at(value));
  const int64_t bytes = tensor.bytes() / tokens_;
  const std::byte* from = tensor.data();
  std::byte* to = whole.data();
  for (const auto [first, count] : spans_) {
    to = std::copy_n(from, count * bytes, std::fill_n(to, first * bytes, std::byte{0}));
    to = std::fill_n(to, (plan_.batch_[1] - first - count) * bytes, std::byte{0});
    from += count * bytes;
  }
  return whole;
}

bool PackedRun::is_zero_at_padding(const Tensor& tensor) const {
  const int64_t size = tensor.count() / plan_.batch_.count();
  const auto* sample = tensor.data<float>();
  const auto is_nonzero = [](float x) { return x != 0; };
  for (const auto [first, count] : spans_) {
    const float* end = sample + plan_.batch_[1] * size;
    if (std::any_of(sample, sample + first * size, is_nonzero) ||
        std::any_of(sample + (first + count) * size, end, is_nonzero)) {
      return false;
    }
    sample = end;
  }
  return true;
}

bool PackedRun::unpack_inputs(const Context& context, const Node& node) {
  for (const ValueId input : node.inputs) {
    if (!plan_.is_packed(input)) {
      continue;
    }
    if ((node.op == "ReduceSum" && !zeroed_.contains(input)) ||
        (node.op == "Attention" &&
         !hides_padding(context, values_[node.input(3)], plan_.shapes_.at(node.outputs[0])[2],
                        spans_, plan_.batch_[1]))) {
      return false;
    }
    values_[input] = unpack(input);
  }
  return true;
}

PackedRun::Outcome PackedRun::run(const Context& context, size_t index, const Step& step,
                                  const void* prepared, std::byte* arena, ChainRunner& runner) {
  using State = PaddingPlan::State;
  const Node& node = plan_.graph_.nodes[step.node];
  const std::vector<ValueId>& tokens = plan_.packed_inputs_[index];
  if (plan_.states_[node.outputs[0]] == State::kSeesPadding) {
    return Outcome::kDone;
  }
  if (tokens.empty()) {
    return unpack_inputs(context, node) ? Outcome::kRunAsUsual : Outcome::kPaddingIsVisible;
  }
  if (step.op->is_view()) {
    packed_[node.outputs[0]] = packed(node.inputs[0]).reshaped(packed_shape(node.outputs[0]));
    return Outcome::kDone;
  }
  if (plan_.states_[node.outputs[0]] == State::kMasked &&
      is_zero_at_padding(values_[tokens[plan_.is_packed(tokens[0]) ? 1 : 0]])) {
    zeroed_.insert(node.outputs[0]);
  }
  const bool is_attention = step.op->per_token == PerToken::kAttention;
  std::vector<const Tensor*> inputs;
  for (const ValueId input : node.inputs) {
    const bool is_mask = is_attention && inputs.size() == 3;
    const bool as_tokens = !is_mask && std::ranges::count(tokens, input) > 0;
    inputs.push_back(input == kNoValue ? nullptr : as_tokens ? &packed(input) : &values_[input]);
  }
  std::vector<Tensor*> outputs;
  for (const Placement& place : step.outputs) {
    const ValueId output = node.outputs[outputs.size()];
    outputs.push_back(
        &(packed_[output] = Tensor(place.dtype, packed_shape(output), arena + place.offset)));
  }
  const Call call{context, node, inputs, outputs, prepared};
  if (is_attention) {
    return run_packed_attention(call, spans_, plan_.batch_[1]) ? Outcome::kDone
                                                               : Outcome::kPaddingIsVisible;
  }
  runner.run(step.node, *step.op, call);
  return Outcome::kDone;
}

}  // namespace samebits
