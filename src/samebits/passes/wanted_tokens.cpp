// A classifier reads only the first token of its last layer, and a prompt needs only the logits of
// its last. The steps that lead there then compute only those tokens, back to the keys and values.
// Each treats tokens apart, so no byte changes.
#include <algorithm>
#include <map>
#include <utility>

#include "samebits/nodes/linear.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

constexpr int kTokenAxis = 1;
constexpr size_t kMaskSlot = 3;
using Slots = std::vector<size_t>;

class WantedTokens : GraphBuilder {
 public:
  // `rows` lists the wanted tokens. kNoValue stands for the first.
  WantedTokens(Graph& graph, ValueId rows) : GraphBuilder(graph), rows_(rows) {}

  void run() {
    std::vector<int> whole_uses = graph_.count_uses();
    std::vector<Slots> slots(graph_.nodes.size());
    for (size_t index = slots.size(); index-- > 0;) {
      const Node& node = graph_.nodes[index];
      if (takes_wanted_tokens(node)) {
        --whole_uses[node.input(0)];
      } else if (std::ranges::all_of(node.outputs, [&](ValueId y) { return whole_uses[y] == 0; })) {
        slots[index] = token_slots(node);
      }
      for (const size_t slot : slots[index]) {
        --whole_uses[node.input(slot)];
      }
    }
    // Taking the first token again does no harm, but taking the listed ones again would.
    std::map<ValueId, ValueId> gathered;
    const auto skip_gather = [&](ValueId& x) { x = gathered.contains(x) ? gathered[x] : x; };
    for (size_t index = 0; Node & node : std::exchange(graph_.nodes, {})) {
      std::ranges::for_each(node.inputs, skip_gather);
      if (const Slots& own = slots[index++]; !own.empty()) {
        shorten(std::move(node), own);
        continue;
      }
      if (takes_wanted_tokens(node) && shortened_.contains(node.input(0))) {
        node.inputs[0] = shortened_[node.input(0)];
        if (rows_ != kNoValue) {
          gathered[node.outputs[0]] = node.inputs[0];
          continue;
        }
      }
      graph_.nodes.push_back(std::move(node));
    }
    std::ranges::for_each(graph_.outputs, skip_gather, &Port::value);
  }

 private:
  const Dims& dims(ValueId value) const { return *graph_.values[value].shape; }

  bool takes_wanted_tokens(const Node& node) const {
    if (node.op != "Gather" || rank(node.input(0)) < 3) {
      return false;
    }
    const Tensor& index = graph_.values[node.input(1)].constant;
    const bool is_first = index && index.count() == 1 && index.integer_at(0) == 0;
    return (rows_ != kNoValue ? node.input(1) == rows_ : is_first) &&
           normalize_axis(node.attributes.integer("axis", 0), rank(node.input(0))) == kTokenAxis;
  }

  // The inputs of which a token of the outputs needs only its own. None if it needs more.
  Slots token_slots(const Node& node) const {
    const ValueId output = node.outputs[0];
    const auto has_no_rank = [&](ValueId x) { return x != kNoValue && rank(x) < 0; };
    if (rank(output) < 3 || dims(output)[kTokenAxis] == 1 || node.inputs.empty() ||
        std::ranges::any_of(node.inputs, has_no_rank)) {
      return {};
    }
    if (node.op == "Split") {
      return normalize_axis(node.attributes.integer("axis", 0), rank(output)) > kTokenAxis
                 ? Slots{0}
                 : Slots();
    }
    const Operator& op = operator_of(node);
    if (node.outputs.size() > 1 && op.per_token != PerToken::kLinear) {
      return {};
    }
    const Dim tokens = dims(output)[kTokenAxis];
    const auto starts_alike = [&](ValueId x) {
      return rank(x) >= 3 && slice(dims(x), 0, 2) == slice(dims(output), 0, 2);
    };
    if (node.op == "Reshape") {
      const std::optional<Shape> rest = concrete(slice(dims(output), 2, rank(output)));
      return rest && rest->count() > 0 && starts_alike(node.input(0)) ? Slots{0} : Slots();
    }
    if (node.op == "Attention") {
      const Dim rows = mask_rows(node);
      return starts_alike(node.input(0)) && (rows == 1 || rows == tokens) ? Slots{0} : Slots();
    }
    const bool is_by_row =
        op.per_token == PerToken::kRotary || (op.is_elementwise && !op.is_random) ||
        (op.per_token == PerToken::kLinear && !mixes_rows(node)) ||
        (op.per_token == PerToken::kNorm &&
         normalize_axis(node.attributes.integer("axis", -1), rank(output)) > kTokenAxis);
    Slots found;
    for (size_t slot = 0; is_by_row && slot < node.inputs.size(); ++slot) {
      const ValueId x = node.inputs[slot];
      if (x == kNoValue || (op.per_token == PerToken::kLinear && slot > 0 && rank(x) < 3 &&
                            std::ranges::count(layers_of(node), x, &LinearLayer::residual) == 0)) {
        continue;
      }
      const int axis = kTokenAxis - rank(output) + rank(x);
      if (axis == kTokenAxis && dims(x)[axis] == tokens) {
        found.push_back(slot);
      } else if (op.per_token == PerToken::kLinear || (axis >= 0 && dims(x)[axis] != 1)) {
        return {};
      }
    }
    return found;
  }

  Dim mask_rows(const Node& attention) const {
    const ValueId mask = attention.input(kMaskSlot);
    return mask == kNoValue || rank(mask) < 2 ? Dim(1) : dims(mask)[rank(mask) - 2];
  }

  ValueId wanted_along(ValueId x, int64_t axis) {
    return emit("Gather", {x, rows_ != kNoValue ? rows_ : integers({0})}, {{"axis", axis}});
  }

  void shorten(Node node, const Slots& slots) {
    const std::vector<ValueId> outputs = node.outputs;
    set_node_name(node.name + (rows_ != kNoValue ? "/wanted_tokens" : "/first_token"));
    if (node.op == "Reshape") {
      Ints shape{0, 0};
      for (const Dim& size : slice(dims(outputs[0]), 2, rank(outputs[0]))) {
        shape.push_back(size.value());
      }
      node.inputs[1] = integers(shape);
      node.attributes.erase("allowzero");
    } else if (node.op == "Attention" && mask_rows(node) != 1) {
      ValueId& mask = node.inputs[kMaskSlot];
      mask = wanted_along(mask, rank(mask) - 2);
    }
    for (const size_t slot : slots) {
      ValueId& x = node.inputs[slot];
      x = shortened_.contains(x) ? shortened_[x] : shortened_[x] = wanted_along(x, kTokenAxis);
    }
    for (size_t index = 0; const ValueId fewer : emit(std::move(node), outputs.size())) {
      shortened_[outputs[index++]] = fewer;
    }
  }

  const ValueId rows_;
  std::map<ValueId, ValueId> shortened_;
};

}  // namespace

void compute_wanted_tokens(Graph& graph, ValueId rows) {
  WantedTokens(graph, rows).run();
  graph.remove_unused();
}

}  // namespace samebits
