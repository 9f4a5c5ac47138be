#include "samebits/nodes/calibrated_tiles.h"

#include <charconv>

namespace samebits {

namespace {

enum Setting : uint8_t { kLowestCode, kHighestCode, kSharesRanges, kMethodNumbers };

}  // namespace

ValueId emit_round_calibrated_tiles(GraphBuilder& graph, ValueId x, const OperandRule& rule) {
  std::vector<double> settings{static_cast<double>(rule.format->lowest),
                               static_cast<double>(rule.format->highest),
                               rule.channelwise || rule.is_constant() ? 0.0 : 1.0};
  if (rule.is_constant()) {
    const ClipRange range =
        rule.static_range.value_or(rule.method.choose({0, 0, {}, *rule.format}));
    settings.insert(settings.end(), {range.low, range.high, range.symmetric ? 1.0 : 0.0});
  } else {
    settings.push_back(rule.method.numbers().empty() ? 1 : rule.method.numbers().front());
  }
  const Tensor list = Tensor::copy_of(DType::kFloat64, {std::ssize(settings)}, settings.data());
  return graph.emit("RoundCalibratedTiles",
                    {x, graph.integers({rule.tile_size}), graph.constant(list, "settings")},
                    {{"method", std::string(rule.is_constant() ? "fixed" : rule.method.name())}});
}

OperandRule rounding_rule(std::string_view method, const Tensor& settings, int64_t tile_size) {
  const bool is_fixed = method == "fixed";
  const Shape shape{kMethodNumbers + (is_fixed ? 3 : 1)};
  if (!settings || settings.dtype() != DType::kFloat64 || settings.shape() != shape) {
    throw ValueError("its settings must be a constant of float64", shape);
  }
  const auto* given = settings.data<double>();
  const double* numbers = given + kMethodNumbers;
  OperandRule rule{.tile_size = tile_size, .channelwise = given[kSharesRanges] == 0};
  for (const Format& format : all_formats()) {
    if (format.is_integer() && format.bits <= 8 &&
        given[kLowestCode] == static_cast<double>(format.lowest) &&
        given[kHighestCode] == static_cast<double>(format.highest)) {
      rule.format = &format;
    }
  }
  if (rule.format == nullptr) {
    throw ValueError("its codes run from ", given[kLowestCode], " to ", given[kHighestCode],
                     "; they must be those of an integer format of at most 8 bits");
  }
  if (is_fixed) {
    const auto low = static_cast<float>(numbers[0]);
    const auto high = static_cast<float>(numbers[1]);
    if (!(low <= 0 && high >= 0) || (numbers[2] != 0 && low != -high)) {
      throw ValueError("its range is ", low, " to ", high,
                       "; it must hold 0, and be centred on 0 if it is symmetric");
    }
    rule.static_range = {low, high, numbers[2] != 0};
    return rule;
  }
  // The method's own parser checks the number. These digits give it back exactly.
  std::array<char, 32> digits{};
  std::to_chars(digits.data(), &digits.back(), numbers[0]);
  rule.method = CalibrationMethod(method == "mse" ? "mse" : concat(method, ',', digits.data()));
  return rule;
}

}  // namespace samebits
