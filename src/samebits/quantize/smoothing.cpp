#include "samebits/quantize/smoothing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "samebits/base/checked.h"
#include "samebits/base/scalar_math.h"

namespace samebits {

namespace {

constexpr std::array<double, 4> kStrengths{0, 0.25, 0.5, 0.75};
// The noise is estimated on this many samples and outputs, evenly spread.
constexpr int64_t kMostSamples = 512;
constexpr int64_t kMostOutputs = 256;
// Rounding to a step s adds noise of power s * s / kUniform.
constexpr double kUniform = 12;
// The shift and the gain cost time in every run, so each must cut the noise's power to this share.
constexpr double kWorthwhile = 0.9;
// A channel counts as at least this share of the mean size, since other data may use it more.
constexpr double kSmallestShare = 0.5;
// A sample with more times the median energy would shift the mean away from all the others.
constexpr double kMostEnergyInMean = 1e4;

// A mean to which no value adds more than the median, so that one outlier cannot lift the floor
// above all the other channels.
double capped_mean(const std::vector<double>& values) {
  std::vector<double> positive;
  std::copy_if(values.begin(), values.end(), std::back_inserter(positive),
               [](double value) { return value > 0; });
  if (positive.empty()) {
    return 0;
  }
  const auto median = positive.begin() + std::ssize(positive) / 2;
  std::nth_element(positive.begin(), median, positive.end());
  const auto count = static_cast<double>(values.size());
  double total = 0;
  for (const double value : values) {
    total += std::min(value, count * *median);
  }
  return total / count;
}

// Each channel's size, value_of(channel), raised to the floor that kSmallestShare sets.
template <typename Value>
std::vector<double> floored(int64_t count, Value value_of) {
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = value_of(i);
  }
  const double mean = capped_mean(values);
  for (double& value : values) {
    value = mean > 0 ? std::max(value, kSmallestShare * mean) : 1;
  }
  return values;
}

// The power of a dynamic layer's rounding noise.
class NoiseModel {
 public:
  NoiseModel(const Context& context, const Tensor& inputs, std::span<const WeightRows> weights,
             const Rule& rule)
      : kernels_(context.kernels),
        rule_(rule),
        size_(inputs.shape()[1]),
        tile_(rule.tile_size > 0 ? rule.tile_size : size_),
        weight_energies_(size_) {
    const int64_t step = ceil_div(inputs.shape()[0], kMostSamples);
    for (int64_t sample = 0; sample < inputs.shape()[0]; sample += step) {
      samples_.push_back(inputs.data<float>() + sample * size_);
    }
    for (const WeightRows& weight : weights) {
      const int64_t outputs = weight.count();
      for (int64_t output = 0; output < outputs; output += ceil_div(outputs, kMostOutputs)) {
        const Tensor row = weight.read(context.pool, output, 1);
        for (int64_t k = 0; k < size_; ++k) {
          const float value = weights_.emplace_back(row.data<float>()[k]);
          weight_energies_[k] += static_cast<double>(value) * value;
        }
      }
    }
  }

  double weight_size(int64_t k) const { return std::sqrt(weight_energies_[k]); }

  double power(const std::vector<float>& shift, const std::vector<float>& gain) const {
    double total = 0;
    for (int64_t first = 0; first < size_; first += tile_) {
      const int64_t end = std::min(first + tile_, size_);
      const auto [input_noise, input_energy] = input_sums(shift, gain, first, end);
      total += (rule_.act_format == nullptr ? 0 : input_noise) +
               weight_steps(gain, first, end) * input_energy / kUniform;
    }
    return total;
  }

 private:
  // Sums over the samples, for one tile: the noise that rounding it sends to the outputs, and its
  // squared values. The tile is really rounded, and not modelled, because the near-zeros after an
  // activation lose less than other values.
  std::pair<double, double> input_sums(const std::vector<float>& shift,
                                       const std::vector<float>& gain, int64_t first,
                                       int64_t end) const {
    const int64_t count = end - first;
    std::vector<float> weights(count);
    for (int64_t k = 0; k < count; ++k) {
      weights[k] =
          static_cast<float>(weight_energies_[first + k] / gain[first + k] / gain[first + k]);
    }
    std::vector<float> x(count);
    std::vector<float> lost(count);
    std::vector<uint8_t> codes(count);
    const auto combine = [&](Binary function, const float* a, const float* b,
                             std::vector<float>& result) {
      kernels_.binary(function, a, 1, b, 1, count, result.data());
    };
    double noise = 0;
    double energy = 0;
    for (const float* sample : samples_) {
      combine(Binary::kSub, sample + first, &shift[first], x);
      combine(Binary::kMul, x.data(), &gain[first], x);
      const RowQuantization grid = kernels_.quantize_row(x.data(), count, scaling_, codes.data());
      const auto zero_point = static_cast<float>(grid.zero_point);
      kernels_.dequantize(codes.data(), CodeType::kUInt8, count, {&grid.scale, &zero_point, false},
                          lost.data());
      combine(Binary::kSub, x.data(), lost.data(), lost);
      combine(Binary::kMul, lost.data(), lost.data(), lost);
      combine(Binary::kMul, lost.data(), weights.data(), lost);
      noise += kernels_.sum(lost.data(), count);
      combine(Binary::kMul, x.data(), x.data(), x);
      energy += kernels_.sum(x.data(), count);
    }
    return {noise, energy};
  }

  double weight_steps(const std::vector<float>& gain, int64_t first, int64_t end) const {
    double steps = 0;
    std::vector<float> scaled(end - first);
    for (int64_t row = 0; row < std::ssize(weights_); row += size_) {
      float low = 0;
      float high = 0;
      kernels_.binary(Binary::kDiv, &weights_[row + first], 1, &gain[first], 1, end - first,
                      scaled.data());
      kernels_.widen_range(scaled.data(), end - first, false, &low, &high);
      const double step = std::ldexp(std::max(high, -low), 1 - rule_.weight_format->bits);
      steps += step * step;
    }
    return steps;
  }

  const Kernels& kernels_;
  const Rule& rule_;
  RowScaling scaling_ = dynamic_scaling(rule_);
  int64_t size_;
  int64_t tile_;
  std::vector<const float*> samples_;
  std::vector<float> weights_;
  std::vector<double> weight_energies_;
};

// Each channel's fourth-power mean, which sees rare peaks without resting on one sample.
std::vector<double> input_sizes(const Tensor& inputs, const std::vector<float>& shift) {
  const int64_t size = std::ssize(shift);
  std::vector<double> sums(size);
  for (int64_t row = 0; row < inputs.count(); row += size) {
    for (int64_t k = 0; k < size; ++k) {
      const double x = inputs.data<float>()[row + k] - shift[k];
      sums[k] += x * x * (x * x);
    }
  }
  return floored(size, [&](int64_t k) { return std::sqrt(std::sqrt(sums[k])); });
}

// The gains' geometric mean is 1, so that the weights keep their size.
std::vector<float> gains_for(const std::vector<double>& inputs, const std::vector<double>& weights,
                             double strength) {
  std::vector<double> logs;
  double total = 0;
  for (size_t k = 0; k < inputs.size(); ++k) {
    total += logs.emplace_back((1 - strength) * portable_log(weights[k]) -
                               strength * portable_log(inputs[k]));
  }
  std::vector<float> gains;
  gains.reserve(logs.size());
  for (const double log : logs) {
    gains.push_back(static_cast<float>(
        portable_pow(std::numbers::e, log - total / static_cast<double>(logs.size()))));
  }
  return gains;
}

}  // namespace

std::vector<double> relative_energies(const Tensor& rows) {
  const int64_t size = rows.shape()[1];
  std::vector<double> energies(rows.shape()[0]);
  for (int64_t row = 0; row < std::ssize(energies); ++row) {
    for (const float x : std::span(rows.data<float>() + row * size, size)) {
      energies[row] += static_cast<double>(x) * x;
    }
  }
  std::vector<double> sorted = energies;
  std::erase(sorted, 0.0);
  std::ranges::sort(sorted);
  for (double& energy : energies) {
    energy /= sorted.empty() ? 1 : sorted[sorted.size() / 2];
  }
  return energies;
}

std::vector<float> column_means(const Tensor& inputs) {
  const int64_t size = inputs.shape()[1];
  const std::vector<double> energies = relative_energies(inputs);
  std::vector<double> sums(size);
  double count = 0;
  for (int64_t row = 0; row < std::ssize(energies); ++row) {
    if (energies[row] <= kMostEnergyInMean) {
      std::transform(sums.begin(), sums.end(), inputs.data<float>() + row * size, sums.begin(),
                     std::plus<>());
      ++count;
    }
  }
  std::vector<float> means(size);
  std::transform(sums.begin(), sums.end(), means.begin(), [&](double sum) { return sum / count; });
  return means;
}

Smoothing choose_smoothing(const Context& context, const Tensor& inputs,
                           std::span<const WeightRows> weights, const Rule& rule) {
  const int64_t size = inputs.shape()[1];
  const NoiseModel noise(context, inputs, weights, rule);
  const std::vector<double> weight_sizes =
      floored(size, [&](int64_t k) { return noise.weight_size(k); });
  const std::vector<float> zeros(size, 0);
  const std::vector<float> ones(size, 1);
  Smoothing best;
  double least = noise.power(zeros, ones);
  for (const bool shifts : {false, true}) {
    const std::vector<float> shift = shifts ? column_means(inputs) : zeros;
    const std::vector<double> sizes = input_sizes(inputs, shift);
    const auto consider = [&](const std::vector<float>& gain, bool scales) {
      const double power =
          noise.power(shift, gain) / (shifts ? kWorthwhile : 1) / (scales ? kWorthwhile : 1);
      if (power < least) {
        least = power;
        best = {shifts ? shift : std::vector<float>(), scales ? gain : std::vector<float>()};
      }
    };
    consider(ones, false);
    for (const double strength : kStrengths) {
      consider(gains_for(sizes, weight_sizes, strength), true);
    }
  }
  return best;
}

void smooth_inputs(const Smoothing& smoothing, Tensor& inputs) {
  const int64_t size = inputs.shape().back();
  for (auto* row = inputs.data<float>(); row < inputs.data<float>() + inputs.count(); row += size) {
    std::transform(smoothing.shift.begin(), smoothing.shift.end(), row, row,
                   [](float shift, float x) { return x - shift; });
    std::transform(smoothing.gain.begin(), smoothing.gain.end(), row, row, std::multiplies<>());
  }
}

void smooth_weight(const Smoothing& smoothing, Tensor& rows, double* offsets) {
  rows = smoothing.gain.empty() ? rows : rows.clone();
  for (int64_t output = 0; output < rows.shape()[0]; ++output) {
    float* row = rows.data<float>() + output * rows.shape()[1];
    for (size_t k = 0; k < smoothing.shift.size(); ++k) {
      offsets[output] += static_cast<double>(row[k]) * smoothing.shift[k];
    }
    std::transform(smoothing.gain.begin(), smoothing.gain.end(), row, row,
                   [](float gain, float w) { return w / gain; });
  }
}

}  // namespace samebits
