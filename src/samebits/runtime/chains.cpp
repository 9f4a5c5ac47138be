#include "samebits/runtime/chains.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/nodes/convolution.h"
#include "samebits/nodes/linear.h"
#include "samebits/ops/matmul/product_parts.h"
#include "samebits/runtime/arena_layout.h"
#include "samebits/runtime/plan.h"

namespace samebits {

namespace {

// Each block reads all of a chain's weights, so they must stay in the last-level cache.
constexpr int64_t kMostWeightBytes = int64_t{8} << 20;
// Narrow rows make longer blocks, whose results take about this much of the second-level cache.
constexpr int64_t kBlockBytes = int64_t{256} << 10;
// With fewer, a thread would read all the weights for too little work.
constexpr int64_t kFewestBlockRows = 32;
// A model whose chains have this little stays in the caches, so smaller blocks repay the reading.
constexpr int64_t kFewWeightBytes = int64_t{2} << 20;
constexpr int64_t kFewestRowsForFewWeights = 8;
// A block has at least this many lines for each one that its neighbours make too.
constexpr int64_t kLinesForRepeat = 4;

class ChainFinder {
 public:
  ChainFinder(const Kernels& kernels, const Graph& graph, const Plan& plan,
              std::span<const Shape> inputs)
      : kernels_(kernels),
        graph_(graph),
        steps_(plan.steps),
        shapes_(planned_shapes(graph, plan, inputs)),
        last_uses_(find_last_uses(graph, plan)) {}

  std::vector<Chain> find() {
    std::vector<Chain> chains;
    for (size_t first = 0; first < steps_.size(); ++first) {
      Chain chain = takes_one_token(first) ? grow_by_slices(first) : grow_by_rows(first);
      if (chain.places.size() > 1) {
        place_inner_values(chain);
        first = chain.end - 1;
        chains.push_back(std::move(chain));
      }
    }
    return chains;
  }

 private:
  const Node& node_at(size_t time) const { return graph_.nodes[steps_[time].node]; }

  int64_t weight_bytes(const Node& node) const {
    const auto bytes_of_weight = [&](ValueId weight) {
      const Value& value = graph_.values[weight];
      return value.weight ? value.weight->stored_bytes()
                          : bytes_of(value.dtype, shapes_.at(weight));
    };
    if (is_fused_convolution(node)) {
      return bytes_of_weight(node.input(ConvolutionInput::kWeight));
    }
    int64_t bytes = 0;
    if (operator_of(node).per_token == PerToken::kLinear) {
      for (const LinearLayer& layer : layers_of(node)) {
        bytes += bytes_of_weight(layer.weight);
      }
    }
    return bytes;
  }

  // For each input, whether the step reads it by rows. Empty if the step cannot run on a block.
  std::vector<bool> row_slots(const Node& node, const Rows& rows, bool is_first) const {
    using Input = ConvolutionInput;
    std::vector<bool> slots(node.inputs.size());
    const auto has_rows = [&](ValueId x) { return x == kNoValue || rows.axes_of(x) > 0; };
    if (is_fused_convolution(node)) {
      const Shape& output = shapes_.at(node.outputs[0]);
      const ValueId zero_point = node.input(Input::kZeroPoint);
      slots[Input::kImages] = is_pointwise(node, shapes_.at(node.input(Input::kWeight))) &&
                              (zero_point == kNoValue || shapes_.at(zero_point).count() == 1);
      if (node.input(Input::kResidual) != kNoValue) {
        slots[Input::kResidual] = true;
      }
      const bool fits = output.count(0, output.rank() - 1) == rows.count &&
                        has_rows(node.input(Input::kResidual)) &&
                        (is_first || slots[Input::kImages]) &&
                        !suits_winograd(kernels_, node, shapes_.at(node.input(Input::kWeight)));
      return fits ? slots : std::vector<bool>();
    }
    const std::vector<ValueId> inputs = rows.inputs_of(node);
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      slots[slot] = std::ranges::count(inputs, node.inputs[slot]) > 0;
    }
    return inputs.empty() || operator_of(node).is_random ? std::vector<bool>() : slots;
  }

  // Whether the step reads something of the chain, and all of that by rows.
  bool follows(const Node& node, const std::vector<bool>& slots) const {
    bool reads_chain = false;
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      if (owners_.contains(node.inputs[slot])) {
        if (!slots[slot]) {
          return false;
        }
        reads_chain = true;
      }
    }
    return reads_chain;
  }

  // The step's window, if it is a depthwise convolution of a large tensor that only it reads, and
  // that the convolution before it makes.
  std::optional<Window> window_to_enclose(size_t time) const {
    if (time >= steps_.size() || steps_[time].outputs.empty() ||
        !is_fused_convolution(node_at(time)) || !is_fused_convolution(node_at(time - 1))) {
      return std::nullopt;
    }
    const Node& node = node_at(time);
    const ValueId x = node_at(time - 1).outputs[0];
    const bool fits = node.input(ConvolutionInput::kImages) == x &&
                      std::ranges::count(node.inputs, x) == 1 && last_uses_.at(x) == time &&
                      steps_[time].outputs[0].shape.count() > 0 &&
                      bytes_of(graph_.values[x].dtype, shapes_.at(x)) > 2 * kBlockBytes;
    return fits ? depthwise_window(node, shapes_.at(x),
                                   shapes_.at(node.input(ConvolutionInput::kWeight)))
                : std::nullopt;
  }

  Chain grow_by_rows(size_t first) {
    Chain chain{first, first};
    const Step& head = steps_[first];
    if (head.outputs.empty() || head.outputs[0].shape.rank() < 2 ||
        (head.op->per_token != PerToken::kLinear && !head.op->is_fused_convolution)) {
      return chain;
    }
    const auto rows_of = [&](size_t time) {
      const Shape& shape = steps_[time].outputs[0].shape;
      return shape.count(0, shape.rank() - 1);
    };
    Rows rows{shapes_, rows_of(first)};
    owners_.clear();
    for (int64_t weights = 0; rows.count > kFewestRowsForFewWeights && chain.end < steps_.size();
         ++chain.end) {
      const Step& step = steps_[chain.end];
      const Node& node = node_at(chain.end);
      const std::optional<Window> window =
          chain.end == first + 1 ? window_to_enclose(chain.end) : std::nullopt;
      const bool starts_rows = chain.end == first || window;
      const Rows own_rows{shapes_, window ? rows_of(chain.end) : rows.count};
      const std::vector<bool> slots =
          step.outputs.empty() ? std::vector<bool>() : row_slots(node, own_rows, starts_rows);
      const int64_t own_weights = slots.empty() ? 0 : weight_bytes(node);
      weights += own_weights;
      if (slots.empty() ||
          (!starts_rows && (!follows(node, slots) || window_to_enclose(chain.end + 1) ||
                            (own_weights > 0 && weights > kMostWeightBytes)))) {
        break;
      }
      rows.count = own_rows.count;
      chain.fewest_units = weights <= kFewWeightBytes ? kFewestRowsForFewWeights : kFewestBlockRows;
      if (window && !slots[ConvolutionInput::kImages]) {
        chain.inner = {chain.places.size(), *window};
      }
      add_step(chain, slots, [&](ValueId value) { return RowPlace{rows.axes_of(value)}; });
    }
    return chain;
  }

  bool takes_one_token(size_t time) const {
    const Step& step = steps_[time];
    return step.op->per_token == PerToken::kLinear && !step.outputs.empty() &&
           std::ranges::all_of(step.outputs, [](const Placement& output) {
             const int64_t columns = output.shape.back();
             return output.shape.count() == columns && columns > 0 && columns % kColumnUnit == 0;
           });
  }

  // A token's tensor is cut along its first axis that is not 1, so a slice's bytes lie together.
  RowPlace place_of_slices(ValueId value) const {
    const Shape& shape = shapes_.at(value);
    int axes = std::min(shape.rank(), 1);
    while (axes < shape.rank() && shape[axes - 1] == 1) {
      ++axes;
    }
    return {axes, {}, shape.count(0, axes)};
  }

  // For each input, whether the step reads it by slices. Empty if it mixes them.
  std::vector<bool> slice_slots(const Node& node, bool is_first) const {
    const Operator& op = operator_of(node);
    if (op.keeps_heads_apart) {
      const bool has_heads = std::ranges::all_of(node.inputs, [&](ValueId x) {
        return place_of_slices(x).axes == 3 && shapes_.at(x)[2] > 1;
      });
      return std::vector<bool>(has_heads ? node.inputs.size() : 0, true);
    }
    if (is_first) {
      std::vector<bool> slots(node.inputs.size());
      for (size_t layer = 0; layer < node.outputs.size(); ++layer) {
        slots[residual_slot(layer)] = node.inputs[residual_slot(layer)] != kNoValue;
      }
      return slots;
    }
    if (op.is_layer || op.is_fused_convolution) {
      return {};
    }
    // A view only has to keep the bytes in order, as it does for a single row.
    return row_slots(
        node, {shapes_, op.is_view() ? 1 : place_of_slices(node.outputs[0]).rows_in_slice}, false);
  }

  Chain grow_by_slices(size_t first) {
    Chain chain{first, first};
    owners_.clear();
    int64_t products = 0;
    for (const Placement& output : steps_[first].outputs) {
      chain.slices = std::gcd(chain.slices, output.shape.back() / kColumnUnit);
      products += output.shape.back() * shapes_.at(node_at(first).inputs[0]).back();
    }
    for (; chain.end < steps_.size() && !steps_[chain.end].outputs.empty(); ++chain.end) {
      const Node& node = node_at(chain.end);
      const std::vector<bool> slots = slice_slots(node, chain.end == first);
      if (slots.empty() || (chain.end > first && !follows(node, slots))) {
        break;
      }
      add_step(chain, slots, [&](ValueId value) {
        const RowPlace place = place_of_slices(value);
        chain.slices = std::gcd(chain.slices, place.rows_in_slice);
        return place;
      });
    }
    for (std::vector<RowPlace>& places : chain.places) {
      for (RowPlace& place : places) {
        place.rows_in_slice /= place.axes > 0 ? chain.slices : 1;
      }
    }
    // As many slices as make a task that is worth a thread.
    chain.fewest_units = ceil_div(kMinTaskProducts * chain.slices, std::max<int64_t>(products, 1));
    return chain;
  }

  // Adds the step at the chain's end.
  void add_step(Chain& chain, const std::vector<bool>& slots,
                FunctionRef<RowPlace(ValueId)> place_of) {
    const Node& node = node_at(chain.end);
    const bool is_view = steps_[chain.end].op->is_view();
    for (const ValueId output : node.outputs) {
      owners_[output] = is_view ? owners_.at(node.inputs[0]) : output;
    }
    if (is_view) {
      return;
    }
    std::vector<RowPlace>& places = chain.places.emplace_back();
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      places.push_back(slots[slot] ? place_of(node.inputs[slot]) : RowPlace());
    }
    for (const ValueId output : node.outputs) {
      places.push_back(place_of(output));
    }
  }

  void place_inner_values(Chain& chain) const {
    ArenaLayout memory;
    std::map<ValueId, std::pair<int64_t, int64_t>> alive;  // each one's offset and size
    int64_t written = 1;
    auto places = chain.places.begin();
    for (size_t time = chain.first; time < chain.end; ++time) {
      if (steps_[time].op->is_view()) {
        continue;
      }
      const Node& node = node_at(time);
      for (size_t slot = node.inputs.size(); const ValueId output : node.outputs) {
        const Shape& shape = shapes_.at(output);
        const RowPlace& place = (*places)[slot++];
        const int64_t bytes = place.rows_in_slice * bytes_of(graph_.values[output].dtype,
                                                             shape.slice(place.axes, shape.rank()));
        written += bytes;
        if (last_uses_.at(output) < chain.end) {
          alive[output] = {memory.take(bytes), bytes};
        }
      }
      auto place = (places++)->begin();
      for (const auto* values : {&node.inputs, &node.outputs}) {
        for (const ValueId value : *values) {
          if (owners_.contains(value) && alive.contains(owners_.at(value))) {
            place->offset = alive[owners_.at(value)].first;
          }
          ++place;
        }
      }
      std::erase_if(alive, [&](const auto& own) {
        const bool is_dead = last_uses_.at(own.first) <= time;
        if (is_dead) {
          memory.give_back(own.second.first, own.second.second);
        }
        return is_dead;
      });
    }
    chain.memory_for_row = memory.bytes();
    if (chain.slices > 0) {
      chain.most_units = chain.slices;
      return;
    }
    chain.most_units = std::max(kBlockBytes / written / kBlockRows, int64_t{1}) * kBlockRows;
    if (chain.inner) {
      const WindowAxis& height = chain.inner->window.axes[1];
      const int64_t repeated =
          std::max<int64_t>((height.kernel - 1) * height.dilation + 1 - height.stride, 0);
      chain.unit_rows = chain.inner->window.axes[2].output;
      chain.fewest_units = std::max<int64_t>(kLinesForRepeat * repeated / height.stride, 1);
      chain.most_units = std::max(kBlockBytes / written / chain.unit_rows, 2 * chain.fewest_units);
    }
  }

  const Kernels& kernels_;
  const Graph& graph_;
  const std::vector<Step>& steps_;
  const std::unordered_map<ValueId, Shape> shapes_;
  const std::unordered_map<ValueId, size_t> last_uses_;
  // The values of the chain that is growing, each with the one whose bytes it has.
  std::unordered_map<ValueId, ValueId> owners_;
};

}  // namespace

bool Chain::suits(int64_t units, int64_t threads) const {
  // Slices are few, and a thread with one more than the others would hold them all up.
  constexpr int64_t kUnitsForEachIdle = 8;
  const bool is_even = (round_up(units, threads) - units) * kUnitsForEachIdle <= units;
  // A chain of one block would gain nothing.
  const bool has_blocks = threads > 1 || units > most_units;
  return has_blocks && units >= fewest_units * threads && (slices == 0 || is_even);
}

std::vector<Chain> find_chains(const Kernels& kernels, const Graph& graph, const Plan& plan,
                               std::span<const Shape> inputs) {
  return ChainFinder(kernels, graph, plan, inputs).find();
}

}  // namespace samebits
