#include "samebits/quantize/block_scales.h"

#include <algorithm>
#include <cmath>

#include "samebits/base/half.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

// The search puts a group's extremes at this many places around the outermost codes.
constexpr int kTriedPlaces = 13;

// What the nearest code stands for. All are whole numbers, so halves decide.
class Meanings {
 public:
  explicit Meanings(const Format& format) {
    const std::vector<float> all = format.blocks->meanings();
    for (size_t half = 0, code = 0; half < by_half_.size(); ++half) {
      while (code + 1 < all.size() &&
             static_cast<float>(half) - kReach >= all[code] + all[code + 1]) {
        ++code;
      }
      by_half_[half] = all[code];
    }
  }

  float nearest(float x) const {
    return by_half_[static_cast<int>(std::min(std::max(0.0F, 2 * x + kReach), 2.0F * kReach - 1))];
  }
  float lowest() const { return by_half_.front(); }
  float highest() const { return by_half_.back(); }

 private:
  static constexpr int kReach = 256;
  std::array<float, size_t{2} * kReach> by_half_{};
};

struct GroupFit {
  float scale = kSmallestHalf;
  float minimum = 0;
  // What it takes off the weighted sum of the squared weights.
  double gain = -HUGE_VAL;
};

struct Group {
  // Rounds with these parameters, and fits new ones to those codes by least squares.
  GroupFit refit(float scale, float minimum) const {
    const float inverse = 1 / scale;
    double count = 0;
    double values = 0;
    double codes = 0;
    double squares = 0;
    double products = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      const double code = meanings.nearest((x[i] - minimum) * inverse);
      const double weight = importance[i];
      count += weight;
      values += weight * x[i];
      codes += weight * code;
      squares += weight * code * code;
      products += weight * code * x[i];
    }
    const double spread = count * squares - codes * codes;
    double offset = blocks.has_minimum() && spread > 1e-9 * count * squares
                        ? (squares * values - codes * products) / spread
                        : minimum;
    // Multipliers have no sign, so all of a block's minimums lie on one side of 0.
    offset = blocks.has_multipliers() ? std::min(offset, 0.0) : offset;
    const double step = squares > 0 ? (products - offset * codes) / squares : scale;
    return {static_cast<float>(step), static_cast<float>(offset),
            2 * (step * products + offset * values - step * offset * codes) -
                step * step * squares - offset * offset * count};
  }

  GroupFit fit() const {
    const auto [least, most] = std::ranges::minmax(x);
    const float low = blocks.has_multipliers() ? std::min(least, 0.0F) : least;
    const float extreme = most > -least ? most : least;
    if ((blocks.has_minimum() ? most - low : std::abs(extreme)) < kSmallestHalf) {
      return {.minimum = blocks.has_minimum() ? low : 0};
    }
    // A fifth of an even step.
    const float step = (meanings.highest() - meanings.lowest()) / 5 /
                       static_cast<float>(blocks.code_format.highest);
    GroupFit best;
    const auto consider = [&](float scale, float minimum) {
      const GroupFit own = refit(scale, minimum);
      best = own.gain > best.gain ? own : best;
    };
    for (int place = -kTriedPlaces / 2; place <= kTriedPlaces / 2; ++place) {
      const float beyond = step * static_cast<float>(place);
      if (blocks.has_minimum()) {
        const float scale = (most - low) / (meanings.highest() + beyond);
        consider(scale, low);
        consider(scale, low + scale * beyond);
        continue;
      }
      consider(extreme / (meanings.lowest() - beyond), 0);
      if (blocks.code_format.table != nullptr) {
        consider(extreme / (meanings.highest() + beyond), 0);
      }
    }
    return best;
  }

  const Blocks& blocks;
  const Meanings& meanings;
  std::span<const float> x;
  const float* importance;
};

uint16_t nonzero_half(float x) {
  const uint16_t half = half_from_float(x);
  if (!std::isfinite(float_from_half(half))) {
    throw ValueError("a scale of ", x, " is beyond float16");
  }
  return float_from_half(half) == 0 ? half_from_float(kSmallestHalf) : half;
}

// Writes one block's float16, and the multiplier of each of its `values`, from `lowest` to
// `highest`. The largest value gets the multiplier that is farthest from 0.
void round_in_two_levels(std::span<const float> values, int lowest, int highest, uint16_t& half,
                         int8_t* multipliers) {
  const float extreme = *std::ranges::max_element(values, {}, [](float x) { return std::abs(x); });
  half = nonzero_half(extreme / static_cast<float>(-lowest > highest ? lowest : highest));
  std::ranges::transform(values, multipliers, [&](float x) {
    return static_cast<int8_t>(std::clamp(std::nearbyint(x / float_from_half(half)),
                                          static_cast<float>(lowest), static_cast<float>(highest)));
  });
}

}  // namespace

BlockScales::BlockScales(const Context& context, const Tensor& rows, const Format& format,
                         std::span<const float> importance)
    : format_(format),
      shape_(rows.shape()),
      scales_(rows.count() / format.group_size),
      minimums_(scales_.size()) {
  const Meanings meanings(format);
  const int64_t size = format.group_size;
  const std::vector<float> even(size, 1);
  for_each_index(context.pool, std::ssize(scales_), size * kTriedPlaces, [&](int64_t group) {
    const GroupFit fit =
        Group{*format.blocks, meanings, std::span(rows.data<float>() + group * size, size),
              importance.empty() ? even.data() : &importance[group * size % shape_[1]]}
            .fit();
    scales_[group] = fit.scale;
    minimums_[group] = fit.minimum;
  });
}

BlockParts BlockScales::rounded(float factor) const {
  const Blocks& blocks = *format_.blocks;
  BlockParts parts(format_, shape_);
  std::vector<float> own(std::max(blocks.multipliers.count, 1));
  for (int64_t block = 0, first = 0; block < parts.scales.count();
       ++block, first += std::ssize(own)) {
    const auto store = [&](Tensor& halves, Tensor& multipliers, int lowest, int highest) {
      uint16_t& half = halves.data<uint16_t>()[block];
      if (multipliers) {
        round_in_two_levels(own, lowest, highest, half, multipliers.data<int8_t>() + first);
      } else {
        half = nonzero_half(own.front());
      }
    };
    std::transform(&scales_[first], &scales_[first] + own.size(), own.begin(),
                   [=](float scale) { return scale * factor; });
    store(parts.scales, parts.multipliers, -blocks.multipliers.offset, blocks.highest_multiplier);
    if (parts.multipliers) {
      int8_t* multipliers = parts.multipliers.data<int8_t>() + first;
      std::replace(multipliers, multipliers + own.size(), 0, 1);
    }
    if (parts.minimums) {
      // The middle of each group's range stays where it was.
      for (int64_t group = first; float& minimum : own) {
        minimum = minimums_[group] + (scales_[group] - parts.scale_of(group)) *
                                         static_cast<float>(format_.highest) / 2;
        minimum = parts.multipliers ? std::min(minimum, 0.0F) : minimum;
        ++group;
      }
      store(parts.minimums, parts.minimum_multipliers, -blocks.highest_multiplier, 0);
    }
  }
  return parts;
}

Quantization quantization_of(const BlockParts& parts) {
  const Format& format = parts.format.blocks->code_format;
  const Grouping grouping(parts.codes.shape(), {0, parts.format.group_size});
  Tensor scales(DType::kFloat32, grouping.parameter_shape());
  Tensor zero_points(DType::kFloat32, grouping.parameter_shape());
  const auto middle = static_cast<float>(format.is_integer() ? 1 << (format.bits - 1) : 0);
  for (int64_t group = 0; group < scales.count(); ++group) {
    const float scale = scales.data<float>()[group] = parts.scale_of(group);
    zero_points.data<float>()[group] = parts.minimums ? -parts.minimum_of(group) / scale : middle;
  }
  return Quantization::as_stored(format, grouping, scales, zero_points);
}

}  // namespace samebits
