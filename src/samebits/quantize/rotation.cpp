#include "samebits/quantize/rotation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "samebits/quantize/smoothing.h"

namespace samebits {

namespace {

constexpr int64_t kSampledOutputs = 512;
constexpr double kMostMedians = 16;

// Adds each channel's share of the rows' energy, once for each row. No row counts for more than
// kMostMedians.
void add_energies(const Tensor& rows, std::vector<double>& energies) {
  const int64_t size = std::ssize(energies);
  const std::vector<double> sizes = relative_energies(rows);
  std::vector<double> own(size);
  for (int64_t row = 0; row < std::ssize(sizes); ++row) {
    const double share = 1 / std::max(sizes[row] / kMostMedians, 1.0);
    for (int64_t k = 0; k < size; ++k) {
      const double x = rows.data<float>()[row * size + k];
      own[k] += x * x * share;
    }
  }
  const double total = std::accumulate(own.begin(), own.end(), 0.0);
  for (int64_t k = 0; total > 0 && k < size; ++k) {
    energies[k] += own[k] / total * static_cast<double>(sizes.size());
  }
}

// Relative to the median, and with a floor: other data may wake a channel that these leave dead.
std::vector<double> relative(std::vector<double> energies, double floor) {
  std::vector<double> sorted = energies;
  std::erase(sorted, 0.0);
  std::ranges::sort(sorted);
  for (double& energy : energies) {
    energy = sorted.empty() ? 1 : energy / sorted[sorted.size() / 2] + floor;
  }
  return energies;
}

}  // namespace

// After the rotation, rounding adds noise in proportion to the product of the two sides' energies.
// The fourth root of their ratio in each channel makes that product least.
Rotation choose_rotation(const Context& context, const Tensor& inputs,
                         std::span<const WeightRows> weights) {
  const int64_t size = weights.front().row_size();
  std::vector<double> of_inputs(size);
  std::vector<double> of_weights(size);
  if (inputs) {
    add_energies(inputs, of_inputs);
  }
  for (const WeightRows& weight : weights) {
    add_energies(weight.sample(context.pool, kSampledOutputs), of_weights);
  }
  of_inputs = relative(of_inputs, 1);
  of_weights = relative(of_weights, 0.01);
  Rotation rotation = Rotation::plain(size);
  for (int64_t k = 0; k < size; ++k) {
    rotation.gain[k] *= static_cast<float>(std::sqrt(std::sqrt(of_weights[k] / of_inputs[k])));
  }
  return rotation;
}

}  // namespace samebits
