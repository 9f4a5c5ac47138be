#include "samebits/calib/observer.h"

#include <cmath>
#include <utility>

#include "samebits/base/checked.h"
#include "samebits/base/float_mode.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

void check_settings(const ObserverSettings& settings) {
  if (const std::optional<float> constant = settings.averaging_constant) {
    if (!(*constant > 0 && *constant <= 1)) {
      throw ValueError("averaging_constant is ", *constant, "; it must be above 0 and at most 1");
    }
    if (settings.method.needs() != Needs::kRangeOnly || !settings.method.reads_data()) {
      throw ValueError("calibration is '", settings.method.text(),
                       "'; a moving average works with absmax and minmax");
    }
  }
  if (!(settings.min_scale >= 0) || !std::isfinite(settings.min_scale)) {
    throw ValueError("min_scale is ", settings.min_scale, "; it must be finite and not negative");
  }
  if (settings.granularity.tile_size.value_or(1) < 1) {
    throw ValueError("tile_size is ", *settings.granularity.tile_size, "; it must be 1 or more");
  }
}

bool is_valid(const Summary& summary, Needs needs) {
  const auto& words = summary.squares.words;
  const auto& bins = summary.histogram.bins;
  if (needs == Needs::kSquares) {
    return words.size() == SquareSum::kWords && words[0] > 0 && words[0] < INT64_MAX / 2 &&
           std::all_of(words.begin() + 1, words.end(),
                       [](int64_t digit) { return std::in_range<uint32_t>(digit); });
  }
  return std::ranges::all_of(bins, &Histogram::Bin::is_valid) &&
         std::ranges::adjacent_find(bins, std::greater_equal<>(), &Histogram::Bin::key) ==
             bins.end();
}

void check_state(const ObserverState& state, Needs needs) {
  const auto groups = static_cast<size_t>(state.batches > 0 ? state.parameter_shape.count() : 0);
  bool valid = state.batches >= 0 && state.ranges.low.size() == groups &&
               state.ranges.high.size() == groups &&
               state.summaries.size() == (needs == Needs::kRangeOnly ? 0 : groups);
  for (size_t group = 0; valid && group < groups; ++group) {
    valid = std::isfinite(state.ranges.low[group]) && std::isfinite(state.ranges.high[group]) &&
            (needs == Needs::kRangeOnly || is_valid(state.summaries[group], needs));
  }
  if (!valid) {
    throw ValueError("the observer's state is damaged");
  }
}

float moved(float from, float to, float weight) {
  const float distance = to - from;
  return std::isfinite(distance) ? from + weight * distance : from * (1 - weight) + to * weight;
}

}  // namespace

Observer::Observer(ObserverSettings settings, ObserverState state)
    : settings_(std::move(settings)), state_(std::move(state)) {
  check_settings(settings_);
  check_state(state_, settings_.method.needs());
}

void Observer::check_same_groups(const Shape& parameter_shape, const std::string& source) const {
  if (state_.batches > 0 && parameter_shape != state_.parameter_shape) {
    throw ValueError(source, " needs scales of shape ", parameter_shape, ", but this observer has ",
                     state_.parameter_shape,
                     "; the channels and tiles must be the same in every batch");
  }
}

void Observer::absorb(const Shape& parameter_shape, const Ranges& ranges, float weight) {
  if (state_.batches == 0) {
    state_.parameter_shape = parameter_shape;
    state_.ranges = ranges;
    state_.summaries.resize(settings_.method.needs() == Needs::kRangeOnly ? 0 : ranges.low.size());
  } else if (settings_.averaging_constant) {
    for (size_t group = 0; group < ranges.low.size(); ++group) {
      state_.ranges.low[group] = moved(state_.ranges.low[group], ranges.low[group], weight);
      state_.ranges.high[group] = moved(state_.ranges.high[group], ranges.high[group], weight);
    }
  } else {
    state_.ranges.widen(ranges);
  }
}

void Observer::update(const Context& context, const Tensor& batch) {
  const StandardFloatMode mode;
  const Tensor values = as_float32(context, batch, "x");
  if (values.count() == 0) {
    return;
  }
  const Grouping grouping(values.shape(), settings_.granularity);
  check_same_groups(grouping.parameter_shape(), concat("a batch of shape ", values.shape()));
  const Ranges ranges = measure_ranges(context, values, grouping);
  const Needs needs = settings_.method.needs();
  std::vector<Summary> summaries(needs == Needs::kRangeOnly ? 0 : ranges.low.size());
  if (!summaries.empty()) {
    const Summary none;
    summarize(context, values, grouping, needs, [&](int64_t group, const Summary& summary) {
      summaries[group] = summary;
      summaries[group].merge(state_.batches > 0 ? state_.summaries[group] : none);
    });
  }
  // The state changes only now, when nothing can interrupt the call any more.
  absorb(grouping.parameter_shape(), ranges, settings_.averaging_constant.value_or(0));
  state_.summaries = std::move(summaries);
  ++state_.batches;
}

void Observer::merge(const Observer& other) {
  if (settings_ != other.settings_) {
    throw ValueError(
        "the observers differ in dtype, axis, tile_size, calibration, averaging_constant or "
        "min_scale; only equal ones merge");
  }
  if (other.state_.batches == 0) {
    return;
  }
  const StandardFloatMode mode;
  check_same_groups(other.state_.parameter_shape, "the other observer");
  const int64_t batches = checked_add(state_.batches, other.state_.batches);
  absorb(other.state_.parameter_shape, other.state_.ranges,
         static_cast<float>(other.state_.batches) / static_cast<float>(batches));
  state_.batches = batches;
  for (size_t group = 0; group < state_.summaries.size(); ++group) {
    state_.summaries[group].merge(other.state_.summaries[group]);
  }
}

Calibration Observer::calibrate(const Context& context) const {
  if (state_.batches == 0) {
    throw ValueError("the observer has seen no data; call update with a batch that is not empty");
  }
  Calibration result(state_.parameter_shape);
  const Summary none;
  const int64_t cost =
      state_.summaries.empty() ? 1 : 1 + 16 * std::ssize(state_.summaries[0].histogram.bins);
  for_each_index(context.pool, result.scale.count(), cost, [&](int64_t group) {
    result.fill(group, settings_.method, *settings_.type, state_.ranges,
                state_.summaries.empty() ? none : state_.summaries[group], settings_.min_scale);
  });
  return result;
}

QTensor Observer::quantize(const Context& context, const Tensor& x) const {
  const Calibration result = calibrate(context);
  return samebits::quantize(context, x,
                            Quantization(*settings_.type, {x.shape(), settings_.granularity},
                                         result.scale, result.zero_point));
}

}  // namespace samebits
