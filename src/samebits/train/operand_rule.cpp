#include "samebits/train/operand_rule.h"

#include <cmath>

#include "samebits/base/float_mode.h"
#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

// From this many batches on, each new batch moves a static range by the same share.
constexpr int64_t kAveragedBatches = 100;

Tensor range_of(float low, float high) { return Tensor::of(std::vector<float>{low, high}); }

void check_range(const Tensor& range) {
  if (range.dtype() != DType::kFloat32 || range.shape() != Shape{2}) {
    throw ValueError("a range is ", range.dtype(), range.shape(), "; it must be float32[2]");
  }
}

// These methods leave no value outside their range.
bool covers_all(const CalibrationMethod& method) {
  return (method.name() == "absmax" || method.name() == "minmax") && method.factor() >= 1;
}

// A format with blocks has no other tiles.
int64_t tile_size_for(const Format* format, int64_t asked) {
  return format != nullptr && format->scale_table != nullptr ? format->group_size : asked;
}

}  // namespace

OperandRule OperandRule::of_forward(const Rule& rule, Side side, const Tensor& act_range) {
  const bool is_lhs = side == Side::kLhs;
  OperandRule own{is_lhs ? rule.act_format : rule.weight_format,
                  is_lhs ? rule.act_method : rule.weight_method, rule.tile_size,
                  !rule.disable_channelwise_axes, is_lhs && rule.act_static_scale};
  own.tile_size = tile_size_for(own.format, own.tile_size);
  own.is_weight = !is_lhs;
  own.keeps_mask =
      rule.clip_gradients && own.format != nullptr && (own.is_static || !covers_all(own.method));
  if (own.is_static && act_range) {
    check_range(act_range);
    const float low = act_range.data<float>()[0];
    const float high = act_range.data<float>()[1];
    if (low > 0 || high < 0) {
      throw ValueError("act_range is ", low, " to ", high, "; it must hold 0");
    }
    const float bound = std::isnan(low) || -low > high ? -low : high;
    own.static_range =
        own.is_symmetric() ? ClipRange{-bound, bound, true} : ClipRange{low, high, false};
  }
  return own;
}

OperandRule OperandRule::of_gradient(const Rule& rule, Side side) {
  return {rule.bwd_format, rule.bwd_method,
          tile_size_for(rule.bwd_format, side == Side::kRhs ? rule.bwd_weight_grad_tile_size : 0),
          !rule.disable_channelwise_axes};
}

OperandRule OperandRule::of_requantized(const Rule& rule, Side side) {
  const OperandRule gradient = of_gradient(rule, side);
  const Format* other = side == Side::kLhs ? rule.weight_format : rule.act_format;
  const bool stays_float = gradient.format == nullptr || rule.use_original_residuals ||
                           (other != nullptr && other->is_trellis());
  return {.format = stays_float ? nullptr : other,
          .tile_size = tile_size_for(other, gradient.tile_size),
          .channelwise = gradient.channelwise};
}

bool OperandRule::is_symmetric() const {
  const std::array<float, 2> sample{-1, 2};
  Summary summary;
  summary.squares.add(sample);
  summary.histogram.add(sample);
  return format == nullptr || method.choose({sample[0], sample[1], summary, *format}).symmetric;
}

Rotation rotation_for(const Rule& rule, int64_t depth) {
  return is_rotated(rule) ? Rotation::plain(depth) : Rotation();
}

Tensor batch_range(const Context& context, const Tensor& x, const Rule& rule) {
  const StandardFloatMode mode;
  if (rule.act_format == nullptr) {
    throw ValueError("act_qtype is None, so the activations have no range");
  }
  Tensor values = as_float32(context, x, "lhs");
  if (values.count() == 0) {
    return range_of(INFINITY, -INFINITY);
  }
  values = rotated_inputs(context, rotation_for(rule, x.rank() > 0 ? x.shape().back() : 1), values);
  float low = 0;
  float high = 0;
  context.kernels.widen_range(values.data<float>(), values.count(), false, &low, &high);
  if (std::isnan(low)) {
    return range_of(-INFINITY, INFINITY);
  }
  ClipRange range{};
  summarize(context, values, Grouping(values.shape(), {}), rule.act_method.needs(),
            [&](int64_t /*group*/, const Summary& summary) {
              range = rule.act_method.choose({low, high, summary, *rule.act_format});
            });
  return range_of(range.low, range.high);
}

Tensor moved_range(const Tensor& range, int64_t batches, const Tensor& seen) {
  const StandardFloatMode mode;
  check_range(range);
  check_range(seen);
  const auto* old = range.data<float>();
  const auto* ends = seen.data<float>();
  if (!std::isfinite(ends[0]) || !std::isfinite(ends[1])) {
    return range.clone();
  }
  if (batches <= 0) {
    return seen.clone();
  }
  const auto parts = static_cast<float>(std::min(batches, kAveragedBatches - 1) + 1);
  return range_of(old[0] + (ends[0] - old[0]) / parts, old[1] + (ends[1] - old[1]) / parts);
}

}  // namespace samebits
