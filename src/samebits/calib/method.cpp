#include "samebits/calib/method.h"

#include <array>
#include <charconv>
#include <cmath>

#include "samebits/base/float_mode.h"

namespace samebits {

using Numbers = std::span<const double>;

struct CalibrationMethod::Definition {
  std::string_view name;
  std::string_view usage;
  bool (*accepts)(Numbers numbers);
  ClipRange (*choose)(const Observed& observed, Numbers numbers);
  Needs needs = Needs::kRangeOnly;
};

namespace {

float factor(Numbers numbers) { return numbers.empty() ? 1 : static_cast<float>(numbers[0]); }

ClipRange around_zero(float bound) { return {0 - bound, bound, true}; }

bool is_one_positive(Numbers numbers) { return numbers.size() == 1 && factor(numbers) > 0; }
bool is_optional_factor(Numbers numbers) { return numbers.empty() || is_one_positive(numbers); }
bool is_percent(Numbers numbers) { return is_one_positive(numbers) && numbers[0] <= 100; }
bool is_bounds(Numbers numbers) {
  return is_one_positive(numbers) ||
         (numbers.size() == 2 && numbers[0] <= 0 && numbers[1] >= 0 && numbers[0] < numbers[1]);
}

ClipRange absmax(const Observed& seen, Numbers numbers) {
  return around_zero(std::max(seen.high, -seen.low) * factor(numbers));
}

ClipRange minmax(const Observed& seen, Numbers numbers) {
  return {seen.low * factor(numbers), seen.high * factor(numbers), false};
}

ClipRange rms(const Observed& seen, Numbers numbers) {
  return around_zero(static_cast<float>(seen.summary.squares.root_mean_square()) * factor(numbers));
}

ClipRange fixed(const Observed& /*seen*/, Numbers numbers) {
  const auto high = static_cast<float>(numbers.back());
  const float low = numbers.size() == 1 ? -high : static_cast<float>(numbers[0]);
  return {low, high, low == -high};
}

constexpr std::array<CalibrationMethod::Definition, 6> kMethods{{
    {"absmax", "absmax[,f] with f > 0", is_optional_factor, absmax},
    {"minmax", "minmax[,f] with f > 0", is_optional_factor, minmax},
    {"rms", "rms,f with f > 0", is_one_positive, rms, Needs::kSquares},
    {"fixed", "fixed,b with b > 0, or fixed,lo,hi with lo <= 0 <= hi and lo < hi", is_bounds,
     fixed},
    {"percentile", "percentile,p with 0 < p <= 100", is_percent,
     [](const Observed& seen, Numbers numbers) { return percentile_range(seen, numbers[0]); },
     Needs::kHistogram},
    {"mse", "mse, with no number", [](Numbers numbers) { return numbers.empty(); },
     [](const Observed& seen, Numbers) { return least_error_range(seen); }, Needs::kHistogram},
}};

// The comma-separated fields, in lower case and without surrounding spaces.
std::vector<std::string> fields_of(std::string_view text) {
  std::vector<std::string> fields(1);
  for (const char c : text) {
    if (c == ',') {
      fields.emplace_back();
    } else if (c != ' ' || !fields.back().empty()) {
      fields.back() += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    }
  }
  for (std::string& field : fields) {
    field.erase(field.find_last_not_of(' ') + 1);
  }
  return fields;
}

// NaN unless the whole field is a number that float32 holds.
double number_in(const std::string& field) {
  double number = NAN;
  const char* end = std::from_chars(field.data(), field.data() + field.size(), number).ptr;
  return end == field.data() + field.size() && std::isfinite(static_cast<float>(number)) ? number
                                                                                         : NAN;
}

}  // namespace

CalibrationMethod::CalibrationMethod(std::string_view text, const std::string& argument)
    : text_(text) {
  const StandardFloatMode mode;
  const std::vector<std::string> fields = fields_of(text);
  const auto* found = std::ranges::find(kMethods, std::string_view(fields[0]), &Definition::name);
  if (found == kMethods.end()) {
    std::vector<std::string_view> names(kMethods.size());
    std::ranges::transform(kMethods, names.begin(), &Definition::name);
    throw ValueError(argument, " is '", text, "'; the methods are ", join(names));
  }
  definition_ = found;
  std::transform(fields.begin() + 1, fields.end(), std::back_inserter(numbers_), number_in);
  if (!found->accepts(numbers_)) {
    throw ValueError(argument, " is '", text, "'; it must be ", found->usage);
  }
}

std::string_view CalibrationMethod::name() const { return definition_->name; }

float CalibrationMethod::factor() const { return samebits::factor(numbers_); }

Needs CalibrationMethod::needs() const { return definition_->needs; }

bool CalibrationMethod::reads_data() const { return definition_->choose != fixed; }

ClipRange CalibrationMethod::choose(const Observed& observed) const {
  return definition_->choose(observed, numbers_);
}

ScaleAndZero parameters_for(const ClipRange& range, const Format& type, float min_scale) {
  if (!std::isfinite(range.low) || !std::isfinite(range.high)) {
    throw ValueError("the calibrated range, ", range.low, " to ", range.high,
                     ", is beyond float32; use a smaller factor");
  }
  const auto steps = static_cast<float>(type.highest - type.lowest);
  // Where the width overflows, half of it does not.
  const bool halved = range.symmetric || !std::isfinite(range.high - range.low);
  const float half_width = range.symmetric ? range.high : range.high / 2 - range.low / 2;
  const float exact =
      std::max(halved ? half_width / (steps / 2) : (range.high - range.low) / steps, min_scale);
  const float scale = exact < kSmallestScale ? 1 : exact;
  if (range.symmetric) {
    return {scale, (type.lowest + type.highest + 1) / 2};
  }
  return {scale, std::clamp<int64_t>(type.lowest - std::llrint(range.low / scale), type.lowest,
                                     type.highest)};
}

}  // namespace samebits
