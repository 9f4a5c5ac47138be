// Makes one Experts node of each chain of AddExpert nodes and the layers that feed them. Both forms
// round alike, so a chain that does not fit keeps its bytes and is only slower.
#include "samebits/nodes/experts.h"

#include <algorithm>
#include <set>

#include "samebits/nodes/control_flow.h"
#include "samebits/passes/rules.h"

namespace samebits {

namespace {

class ExpertFinder {
 public:
  explicit ExpertFinder(const Graph& graph)
      : graph_(graph), producers_(graph.values.size()), uses_(graph.count_uses()) {
    for (const Node& node : graph.nodes) {
      for (const ValueId output : node.outputs) {
        producers_[output] = &node;
      }
    }
    // The quantizer asks for the values inside, and must then see the layers too.
    for (const Port& output : graph.outputs) {
      outputs_.insert(output.value);
    }
  }

  // Whether an AddExpert node adds the last of its experts.
  bool is_last(const Node& add) const {
    const std::optional<Dims>& shares = graph_.values[add.input(2)].shape;
    return shares && !shares->empty() && shares->back() == number_in(add) + 1;
  }

  std::optional<Node> fuse(const Node& last) {
    rows_ = nullptr;
    activation_.reset();
    std::vector<ExpertValues> experts;
    ValueId sums = kNoValue;
    for (const Node* add = &last; add != nullptr;) {
      const std::optional<ExpertValues> expert = expert_before(*add);
      if (!expert || add->input(2) != last.input(2) || choices_of(*add) != choices_of(last) ||
          number_in(*add) + std::ssize(experts) != number_in(last) ||
          !has_sizes(*expert, experts.empty() ? *expert : experts.front())) {
        return std::nullopt;
      }
      experts.push_back(*expert);
      sums = add->input(0);
      add = number_in(*add) > 0 && uses_[sums] == 1 ? producer(sums, "AddExpert") : nullptr;
    }
    if (std::ssize(experts) != number_in(last) + 1) {
      return std::nullopt;
    }
    std::ranges::reverse(experts);
    Node node =
        make_experts_node(last.name, {rows_->input(0), sums, last.input(2), choices_of(last)},
                          activation_.value_or(Unary::kIdentity), experts);
    node.outputs = last.outputs;
    return node;
  }

 private:
  // A layer, and what it reads before any cure.
  struct Found {
    ExpertLayer layer;
    Unary activation;
    CureValues cures;
    ValueId source;
  };

  int64_t number_in(const Node& node) const {
    return graph_.values[node.inputs.back()].constant.integer_at(0);
  }

  const Node* producer(ValueId value, std::string_view op) const {
    const Node* node = producers_[value];
    const bool fits = node != nullptr && node->op == op && node->outputs.size() == 1;
    return fits && !outputs_.contains(value) ? node : nullptr;
  }

  bool has_sizes(const ExpertValues& expert, const ExpertValues& like) const {
    const auto shape = [&](const ExpertLayer& layer) { return *graph_.values[layer.weight].shape; };
    const Dims gate = shape(like.layers[0]);
    return shape(expert.layers[0]) == gate && shape(expert.layers[1]) == gate &&
           shape(expert.layers[2]) == Dims{gate[1], gate[0]};
  }

  // If `op` makes `x` with constant vectors, returns those, and moves `x` to what it is made of.
  std::array<ValueId, 2> step_back(ValueId& x, std::string_view op, const Dim& size) const {
    const Node* node = producer(x, op);
    const auto is_vector = [&](ValueId id) {
      return graph_.values[id].constant && graph_.values[id].shape == Dims{size};
    };
    if (node == nullptr || node->attributes.integer("transposed", 0) != 0 ||
        !std::all_of(node->inputs.begin() + 1, node->inputs.end(), is_vector)) {
      return {kNoValue, kNoValue};
    }
    x = node->input(0);
    return {node->input(1), node->input(2)};
  }

  std::optional<Found> layer_before(ValueId y) const {
    const Node* linear = producer(y, "Linear");
    if (linear == nullptr) {
      return std::nullopt;
    }
    const LinearInput input = input_of(*linear);
    const LinearLayer layer = layers_of(*linear).front();
    if (input.settings || layer.residual != kNoValue) {
      return std::nullopt;
    }
    Found found{{layer.weight, layer.bias, input.tiles},
                layer.activation,
                {.shift = input.shift, .gain = input.gain},
                input.value};
    const Dim size = graph_.values[layer.weight].shape->front();
    if (input.shift == kNoValue) {
      CureValues& cures = found.cures;
      cures.gain = input.gain != kNoValue ? input.gain : step_back(found.source, "Mul", size)[0];
      const auto [gain, signs] = step_back(found.source, "Hadamard", size);
      cures = {step_back(found.source, "Sub", size)[0], gain, signs, cures.gain};
    }
    return found;
  }

  std::optional<ExpertValues> expert_before(const Node& add) {
    const std::optional<Found> down = layer_before(add.input(1));
    const Node* product = down ? producer(down->source, "Mul") : nullptr;
    if (!down || product == nullptr) {
      return std::nullopt;
    }
    const std::optional<Found> gate = layer_before(product->input(0));
    const std::optional<Found> up = layer_before(product->input(1));
    const Node* rows = gate ? producer(gate->source, "ExpertRows") : nullptr;
    if (!gate || !up || rows == nullptr || up->source != gate->source || up->cures != gate->cures ||
        up->activation != Unary::kIdentity || down->activation != Unary::kIdentity ||
        gate->activation != activation_.value_or(gate->activation) ||
        choices_of(*rows) != choices_of(add) || number_in(*rows) != number_in(add) ||
        (rows_ != nullptr && rows->input(0) != rows_->input(0))) {
      return std::nullopt;
    }
    rows_ = rows;
    activation_ = gate->activation;
    return ExpertValues{gate->cures, down->cures, {gate->layer, up->layer, down->layer}};
  }

  const Graph& graph_;
  std::vector<const Node*> producers_;
  std::vector<int> uses_;
  std::set<ValueId> outputs_;
  // Of the experts that have been found so far.
  const Node* rows_ = nullptr;
  std::optional<Unary> activation_;
};

}  // namespace

void fuse_experts(Graph& graph, std::vector<NearMiss>& near_misses) {
  if (!has_node(graph, [](const Node& node) { return node.op == "AddExpert"; })) {
    return;
  }
  ExpertFinder finder(graph);
  for (Node& node : graph.nodes) {
    if (node.op != "AddExpert" || !finder.is_last(node)) {
      continue;
    }
    if (std::optional<Node> fused = finder.fuse(node)) {
      node = std::move(*fused);
    } else {
      near_misses.push_back(
          {"experts", node.name, "they are not all gated layers whose gate and up share an input"});
    }
  }
  graph.remove_unused();
}

}  // namespace samebits
