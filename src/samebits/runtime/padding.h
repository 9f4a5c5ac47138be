// Runs an encoder on the real tokens of a padded batch alone.
//
// Linear layers, norms, rotary positions and elementwise operators treat each token by itself, and
// attention does not read the keys that its mask hides. Such steps keep their tensors packed, with
// no padded rows. The real tokens get the same bytes either way.
#pragma once
#include <unordered_map>
#include <unordered_set>

#include "samebits/ops/attention/attention.h"
#include "samebits/runtime/chain_runner.h"
#include "samebits/runtime/plan.h"

namespace samebits {

// Which of the graph's inputs is the attention mask, which is 0 at padded positions.
std::optional<size_t> find_padding_mask(const Graph& graph);

// Which values of one plan can be kept packed, that is, without their padded rows.
class PaddingPlan {
 public:
  PaddingPlan(const Graph& graph, const Plan& plan, std::span<const Shape> inputs, size_t mask);

  // Whether a packed run gives the same bytes for these outputs. With `may_zero`, their padded
  // positions may come out as zeros instead.
  bool allows(std::span<const ValueId> outputs, bool may_zero) const;
  // Whether a packed run has all of the chain's steps packed, or none.
  bool keeps_whole(const Plan& plan, const Chain& chain) const;
  // Sets an output's masked positions to zero, if it has a token axis.
  void zero_padding(ValueId output, std::span<const Tensor> values, Tensor& result) const;

 private:
  friend class PackedRun;

  enum class State : uint8_t {
    kWhole,
    kPacked,
    // Packed, and a product with a factor that may be zero at padded positions.
    kMasked,
    // It depends on padded positions, so a packed run does not compute it.
    kSeesPadding
  };

  Rows tokens() const { return {shapes_, batch_.count()}; }
  // The inputs that have a row for each token, or nothing if the node mixes tokens.
  std::vector<ValueId> token_inputs(const Node& node) const;
  // Whether it has a row for each position, which all samples share.
  bool is_by_position(ValueId value) const;
  bool ignores_padding(const Node& node) const;
  State state_after(const Node& node, const std::vector<ValueId>& tokens) const;
  bool is_packed(ValueId value) const;
  bool has_token_axis(ValueId output) const;

  const Graph& graph_;
  ValueId mask_;
  Shape batch_;  // [samples, tokens]
  std::unordered_map<ValueId, Shape> shapes_;
  std::vector<State> states_;
  // A graph that pools by the first position needs that computed, even if it is padding.
  bool reads_first_position_ = false;
  // For each step, the inputs that it takes packed; none if the step runs as usual.
  std::vector<std::vector<ValueId>> packed_inputs_;
};

// The packed tensors of one run. `values` holds the others.
class PackedRun {
 public:
  enum class Outcome : uint8_t { kDone, kRunAsUsual, kPaddingIsVisible };

  PackedRun(const PaddingPlan& plan, std::vector<Tensor>& values);

  bool has_padding() const { return tokens_ < plan_.batch_.count(); }

  // Runs a step packed, or else makes its inputs whole.
  Outcome run(const Context& context, size_t index, const Step& step, const void* prepared,
              std::byte* arena, ChainRunner& runner);
  const PaddingPlan& plan() const { return plan_; }
  // A new tensor, with zeros at padded positions. Empty if the value is not packed.
  Tensor unpack(ValueId value) const;

 private:
  Shape packed_shape(ValueId value) const;
  const Tensor& packed(ValueId value);
  // False if the node would see the zeros that stand for padded tokens.
  bool unpack_inputs(const Context& context, const Node& node);
  bool is_zero_at_padding(const Tensor& tensor) const;

  const PaddingPlan& plan_;
  std::vector<TokenSpan> spans_;
  int64_t tokens_ = 0;
  std::vector<Tensor>& values_;
  std::unordered_map<ValueId, Tensor> packed_;
  // The products that would have been zero at padded positions.
  std::unordered_set<ValueId> zeroed_;
};

}  // namespace samebits
