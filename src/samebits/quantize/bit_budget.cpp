#include "samebits/quantize/bit_budget.h"

#include <algorithm>
#include <map>
#include <set>

#include "samebits/base/checked.h"

namespace samebits {

namespace {

struct Rung {
  const char* format;
  const char* method;
  // The squared error on normally distributed weights, with that of int8 activations.
  double error;
};
constexpr std::array<Rung, 6> kRungs{{
    {"trellis2", "absmax", 0.11},
    {"trellis3", "absmax", 0.0255},
    {"trellis4", "absmax", 0.0066},
    {"trellis5", "absmax", 0.00185},
    {"int6", "mse", 0.00050},
    {"int8", "absmax", 0.00016},
}};

// What a file takes beside its tensors, a little more than it usually does: for the functions, for
// a node and each of its ports, and for the nodes and names that quantizing a layer adds.
constexpr int64_t kFunctionBytes = 32768;
constexpr int64_t kNodeBytes = 48;
constexpr int64_t kPortBytes = 32;
constexpr int64_t kLayerBytes = 640;
constexpr int64_t kNamesInLayer = 16;

int64_t stored_bytes(const Format& format, int64_t tile_size, int64_t rows, int64_t row_size) {
  if (format.blocks != nullptr) {
    return format.bytes_for(rows * row_size);
  }
  const int64_t scales = rows * (tile_size > 0 ? ceil_div(row_size, tile_size) : 1);
  const int64_t zero_points = format.is_integer() && !format.is_signed() ? scales : 0;
  return format.bytes_for(rows * row_size + zero_points) + scales * size_of(format.scale_dtype);
}

int64_t rung_bytes(size_t rung, int64_t rows, int64_t row_size) {
  const Format& format = format_named(kRungs[rung].format);
  return stored_bytes(format, format.group_size, rows, row_size);
}

// With the bodies of its nodes, and with every weight as it is in the float model.
int64_t graph_bytes(const Graph& graph, std::set<const std::byte*>& counted) {
  int64_t bytes =
      2 * kPortBytes * std::ssize(graph.inputs) + 4 * kPortBytes * std::ssize(graph.outputs);
  for (const Node& node : graph.nodes) {
    bytes += kNodeBytes + std::ssize(node.name) + kPortBytes * std::ssize(node.inputs);
    for (const auto& body : node.bodies) {
      bytes += graph_bytes(*body, counted);
    }
    for (const ValueId input : node.inputs) {
      if (input == kNoValue) {
        continue;
      }
      const Value& value = graph.values[input];
      const Tensor& stored = value.weight ? value.weight->storage() : value.constant;
      const bool is_new = stored && counted.insert(stored.data()).second;
      bytes += (is_new ? stored.bytes() + kPortBytes : 0) + 2 * std::ssize(value.name);
    }
  }
  return bytes;
}

}  // namespace

BitBudget::BitBudget(const Graph& graph, std::span<const Layer> layers, std::vector<Rule> rules,
                     const std::vector<bool>& is_fixed)
    : rules_(std::move(rules)), weights_(count_weights(layers)) {
  if (rules_.size() != layers.size() || is_fixed.size() != layers.size()) {
    throw ValueError("there are ", rules_.size(), " rules for ", layers.size(), " layers");
  }
  std::set<const std::byte*> counted;
  fixed_bytes_ += kFunctionBytes + graph_bytes(graph, counted);
  // Float weights leave the file once no layer reads them.
  for (size_t index = 0; index < layers.size(); ++index) {
    if (rules_[index].weight_format == nullptr) {
      counted.erase(layers[index].elements);
    }
  }
  // In the order of the layers, since that of addresses differs from run to run.
  std::vector<std::vector<size_t>> sharers;
  std::map<std::pair<const std::byte*, bool>, size_t> places;
  for (size_t index = 0; index < layers.size(); ++index) {
    if (const Layer& layer = layers[index]; rules_[index].weight_format != nullptr) {
      const auto [place, is_new] = places.try_emplace(layer.sharing, sharers.size());
      (is_new ? sharers.emplace_back() : sharers[place->second]).push_back(index);
      fixed_bytes_ -=
          counted.erase(layer.elements) > 0 ? layer.shape.count() * layer.float_bytes : 0;
    }
  }
  std::set<ValueId> rotated_inputs;
  std::set<int64_t> rotated_sizes;
  for (const std::vector<size_t>& own : sharers) {
    const Layer& layer = layers[own.front()];
    const int64_t rows = layer.shape[layer.op == "linear" ? 1 : 0];
    const Unit unit{own, rows, layer.shape.count() / rows};
    const bool is_free =
        std::ranges::all_of(
            own, [&](size_t index) { return !is_fixed[index] && layers[index].op != "conv"; }) &&
        unit.row_size % kHadamardOrder == 0;
    for (const size_t index : own) {
      fixed_bytes_ += kLayerBytes + kNamesInLayer * std::ssize(layers[index].name);
    }
    if (is_free) {
      // Layers that read one tensor share its gain, and rows of one size share their signs.
      const bool has_gain = own.size() > 1 || layer.graph != 0 || layer.op == "embedding" ||
                            rotated_inputs.insert(layer.input(graph)).second;
      const bool has_signs = rotated_sizes.insert(unit.row_size).second;
      fixed_bytes_ += (int{has_gain} + int{has_signs}) * bytes_of(DType::kFloat32, {unit.row_size});
      units_.push_back(unit);
      continue;
    }
    // Layers with unequal rules each store their weight. Cures may add a shift, a gain and a bias.
    std::set<std::string> stored;
    for (const size_t index : own) {
      if (const Rule& rule = rules_[index]; stored.insert(weight_recipe(rule)).second) {
        fixed_bytes_ += stored_bytes(*rule.weight_format, rule.tile_size, rows, unit.row_size) +
                        bytes_of(DType::kFloat32, {rows + 2 * unit.row_size});
      }
    }
  }
}

double BitBudget::bits_of(int64_t bytes) const {
  return 8 * static_cast<double>(bytes) / static_cast<double>(std::max<int64_t>(weights_, 1));
}

int64_t BitBudget::bytes_at(size_t rung) const {
  int64_t bytes = fixed_bytes_;
  for (const Unit& unit : units_) {
    bytes += rung_bytes(rung, unit.rows, unit.row_size);
  }
  return bytes;
}

std::pair<double, double> BitBudget::range() const {
  return {bits_of(bytes_at(0)), bits_of(bytes_at(kRungs.size() - 1))};
}

// At 2 bits a loss is no longer in proportion to its error, and at many it drowns in the
// activations'.
size_t BitBudget::trial_rung(double bits) const { return bits < bits_of(bytes_at(2)) ? 1 : 2; }

std::vector<Rule> BitBudget::rules_at(std::span<const size_t> rungs) const {
  std::vector<Rule> rules = rules_;
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    const Rung& rung = kRungs[rungs[unit]];
    for (const size_t layer : units_[unit].layers) {
      rules[layer] = {.weight_format = &format_named(rung.format),
                      .act_format = rules[layer].act_format,
                      .weight_method = CalibrationMethod(rung.method),
                      .rotate = true};
    }
  }
  return rules;
}

std::vector<Rule> BitBudget::trial_rules(double bits) const {
  return rules_at(std::vector(units_.size(), trial_rung(bits)));
}

// For an error of 1. A unit that was not measured has the others' mean loss for each weight.
std::vector<double> BitBudget::unit_losses(double bits, std::span<const double> losses) const {
  if (losses.size() != rules_.size()) {
    throw ValueError("there are ", losses.size(), " losses for ", rules_.size(), " layers");
  }
  std::vector<double> own(units_.size());
  double total = 0;
  double measured = 0;
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    for (const size_t layer : units_[unit].layers) {
      own[unit] += losses[layer] / kRungs[trial_rung(bits)].error;
    }
    total += own[unit];
    measured += own[unit] > 0 ? static_cast<double>(units_[unit].rows * units_[unit].row_size) : 0;
  }
  const double mean = measured > 0 ? total / measured : 1;
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    const double even = mean * static_cast<double>(units_[unit].rows * units_[unit].row_size);
    // The few probes may have missed what a layer is for, so none counts as nearly free.
    own[unit] = own[unit] > 0 ? std::max(own[unit], even / 16) : even;
  }
  return own;
}

// The best value first. A unit's own steps stay in order, since each gains less than the one
// before.
std::vector<BitBudget::Step> BitBudget::steps(std::span<const double> unit_losses) const {
  std::vector<Step> all;
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    const auto bytes = [&](size_t rung) {
      return rung_bytes(rung, units_[unit].rows, units_[unit].row_size);
    };
    for (size_t rung = 1; rung < kRungs.size(); ++rung) {
      all.push_back({unit, rung, bytes(rung) - bytes(rung - 1),
                     unit_losses[unit] * (kRungs[rung - 1].error - kRungs[rung].error)});
    }
  }
  std::ranges::stable_sort(all, std::greater<>(), [](const Step& step) {
    return step.gain / static_cast<double>(std::max<int64_t>(step.bytes, 1));
  });
  return all;
}

std::vector<Rule> BitBudget::choose(double bits, std::span<const double> losses) const {
  std::vector<size_t> rungs(units_.size());
  int64_t bytes = bytes_at(0);
  for (const Step& step : steps(unit_losses(bits, losses))) {
    if (rungs[step.unit] + 1 == step.rung && bits_of(bytes + step.bytes) <= bits) {
      rungs[step.unit] = step.rung;
      bytes += step.bytes;
    }
  }
  return rules_at(rungs);
}

std::vector<std::pair<double, double>> BitBudget::curve(double bits,
                                                        std::span<const double> losses) const {
  const std::vector<double> own = unit_losses(bits, losses);
  const std::vector<Step> all = steps(own);
  // From the largest file down, so that a small loss is no difference of large ones.
  int64_t bytes = bytes_at(kRungs.size() - 1);
  double loss = 0;
  for (const double each : own) {
    loss += each * kRungs.back().error;
  }
  std::vector<std::pair<double, double>> points{{bits_of(bytes), loss}};
  for (auto step = all.rbegin(); step != all.rend(); ++step) {
    points.emplace_back(bits_of(bytes -= step->bytes), loss += step->gain);
  }
  std::ranges::reverse(points);
  return points;
}

}  // namespace samebits
