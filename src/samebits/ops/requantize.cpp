#include "samebits/ops/requantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "samebits/base/float_mode.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

// 255 times this is still finite.
constexpr float kLargestMultiplier = 0x1p120F;
// Beside a larger bias, any sum is lost in float32's rounding.
constexpr double kLargestExactBias = 0x1p62;

}  // namespace

CodeGrid CodeGrid::of(const Quantization& quantization, const char* name) {
  const Format& type = quantization.format();
  if (!type.is_integer() || type.bits != 8) {
    throw TypeError(name, " is ", type.name, "; an integer operator takes uint8 or int8 there");
  }
  if (quantization.scale().rank() != 0) {
    throw ValueError(name, " has scales of shape ", quantization.scale().shape(),
                     "; an integer operator takes one scale for the whole tensor there");
  }
  if (quantization.has_float_zero_point()) {
    throw TypeError(name, " has a float zero point; an integer operator takes an integer one");
  }
  return {*quantization.scale().data<float>(),
          *quantization.zero_point().data<int32_t>() + (type.is_signed() ? kCodeOffset : 0)};
}

float CodeGrid::multiplier(float unit) const {
  const float exact = unit * (1 / scale);
  return std::isnan(exact) ? 0 : std::clamp(exact, -kLargestMultiplier, kLargestMultiplier);
}

CodeGrid CodeGrid::after(const Bounds& clamp) const {
  const auto code_of = [&](float bound) {
    const float code = std::nearbyint(bound * multiplier(1)) + static_cast<float>(zero_point);
    return std::clamp(convert<int32_t>(code), lowest, highest);
  };
  return {scale, zero_point, code_of(clamp.low), code_of(clamp.high)};
}

void requantize(const Kernels& kernels, const float* sums, int64_t count, float multiplier,
                const CodeRange& range, uint8_t* codes) {
  kernels.quantize({sums,
                    count,
                    {&multiplier, &range.zero_point, false},
                    false,
                    range.lowest,
                    range.highest,
                    CodeType::kUInt8,
                    codes});
}

void flip_signs(const uint8_t* from, int64_t count, uint8_t* to) {
  constexpr uint64_t kSigns = 0x8080808080808080;
  constexpr int64_t kWord = sizeof(kSigns);
  int64_t at = 0;
  for (; at + kWord <= count; at += kWord) {
    uint64_t word = 0;
    std::memcpy(&word, from + at, kWord);
    word ^= kSigns;
    std::memcpy(to + at, &word, kWord);
  }
  for (; at < count; ++at) {
    to[at] = from[at] ^ kCodeOffset;
  }
}

Tensor unsigned_codes(const Tensor& codes) {
  if (codes.dtype() == DType::kUInt8) {
    return codes;
  }
  Tensor flipped(DType::kUInt8, codes.shape());
  flip_signs(codes.data<uint8_t>(), codes.count(), flipped.data<uint8_t>());
  return flipped;
}

Requantizer::Requantizer(float input_scale, std::span<const float> weight_scales,
                         const Tensor& bias, const CodeGrid& output, int64_t largest_sum)
    : range_(output.range()) {
  const StandardFloatMode mode;
  for (size_t column = 0; column < weight_scales.size(); ++column) {
    WideColumn wide{input_scale * weight_scales[column], 0, 0};
    if (bias && bias.dtype() == DType::kInt32) {
      wide.bias_units = bias.data<int32_t>()[column];
    } else if (bias) {
      wide.bias = bias.data<float>()[column];
      wide.bias_units = std::nearbyint(wide.bias * (1 / wide.unit));
    }
    is_wide_ =
        is_wide_ || !(std::abs(wide.bias_units) + static_cast<double>(largest_sum) <= INT32_MAX);
    multipliers_.push_back(output.multiplier(std::isfinite(wide.bias_units) ? wide.unit : 1));
    bias_.push_back(convert<int32_t>(wide.bias_units));
    wide_.push_back(wide);
  }
}

void Requantizer::fill(SumFinish& finish, int64_t column) const {
  finish.code_bias = bias_.data() + column;
  finish.multipliers = multipliers_.data() + column;
  finish.range = range_;
}

void Requantizer::apply(const Kernels& kernels, std::span<const int64_t> sums, int64_t column,
                        uint8_t* codes) const {
  thread_local std::vector<float> scaled;
  scaled.clear();
  for (const int64_t sum : sums) {
    const WideColumn& wide = wide_[column];
    auto biased = static_cast<float>(wide.bias_units);
    if (!std::isfinite(wide.bias_units)) {
      biased = static_cast<float>(sum) * wide.unit + wide.bias;
    } else if (std::abs(wide.bias_units) < kLargestExactBias) {
      biased = static_cast<float>(sum + static_cast<int64_t>(wide.bias_units));
    }
    scaled.push_back(biased * multipliers_[column++]);
  }
  requantize(kernels, scaled.data(), std::ssize(scaled), 1, range_, codes);
}

}  // namespace samebits
