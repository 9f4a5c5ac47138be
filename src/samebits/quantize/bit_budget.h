// Chooses each layer's format, so that a file of a given size loses the least.
//
// A layer's loss is measured in one format, and taken to follow the formats' squared errors in the
// others. The layers' losses are taken to add up.
#pragma once
#include "samebits/quantize/layers.h"

namespace samebits {

class BitBudget {
 public:
  // Layers keep their `rules` if `is_fixed` says so, or if they cannot be rotated. The others keep
  // only their activations' format. `graph` is the outermost one.
  BitBudget(const Graph& graph, std::span<const Layer> layers, std::vector<Rule> rules,
            const std::vector<bool>& is_fixed);

  // The least and the most bits a weight that a file can have.
  std::pair<double, double> range() const;

  // Rules under which to measure the losses, with one format near `bits` for every free layer.
  std::vector<Rule> trial_rules(double bits) const;
  // `losses` has one for each layer under trial_rules(bits), or 0 where it is not known.
  std::vector<Rule> choose(double bits, std::span<const double> losses) const;
  // The loss that the best choice is expected to have at each size, as (bits a weight, loss).
  std::vector<std::pair<double, double>> curve(double bits, std::span<const double> losses) const;

 private:
  // Layers that share one weight, and so one format.
  struct Unit {
    std::vector<size_t> layers;
    int64_t rows;
    int64_t row_size;
  };
  // One unit's move to its next format.
  struct Step {
    size_t unit;
    size_t rung;
    int64_t bytes;
    double gain;
  };

  double bits_of(int64_t bytes) const;
  int64_t bytes_at(size_t rung) const;
  size_t trial_rung(double bits) const;
  std::vector<double> unit_losses(double bits, std::span<const double> losses) const;
  std::vector<Step> steps(std::span<const double> unit_losses) const;
  std::vector<Rule> rules_at(std::span<const size_t> rungs) const;

  std::vector<Rule> rules_;
  std::vector<Unit> units_;
  int64_t weights_;
  // Of all that no choice changes.
  int64_t fixed_bytes_ = 0;
};

}  // namespace samebits
