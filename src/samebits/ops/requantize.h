// The one rule by which exact sums become codes again. With p = input scale * weight scale:
//
//   M = p * (1 / output scale)
//   q = clamp(rne(float(sum + rne(bias * (1 / p))) * M) + zero point)
//
// Integer operators work on uint8 codes alone: int8 ones are moved up by 128, with their zero
// point.
#pragma once
#include <span>
#include <vector>

#include "samebits/formats/qtensor.h"
#include "samebits/ops/context.h"

namespace samebits {

// What a tensor's uint8 codes mean, and which of them may be written.
struct CodeGrid {
  // For a tensor with 8-bit codes and one scale. Throws, naming it, for any other.
  static CodeGrid of(const Quantization& quantization, const char* name);

  CodeRange range() const {
    return {static_cast<float>(zero_point), static_cast<float>(lowest),
            static_cast<float>(highest)};
  }
  // M for sums whose unit is `unit`. It is finite, so that a sum of 0 stays 0.
  float multiplier(float unit) const;
  // The grid that gives, from values before a clamp, the codes that this one gives after it.
  CodeGrid after(const Bounds& clamp) const;

  float scale = 1;
  int32_t zero_point = 0;
  int32_t lowest = 0;
  int32_t highest = UINT8_MAX;
};

// codes = clamp(rne(sums * multiplier) + zero point)
void requantize(const Kernels& kernels, const float* sums, int64_t count, float multiplier,
                const CodeRange& range, uint8_t* codes);

// Turns int8 codes into uint8 ones and back. `to` may be `from`.
void flip_signs(const uint8_t* from, int64_t count, uint8_t* to);
// The codes as uint8, shared if they are that already.
Tensor unsigned_codes(const Tensor& codes);

// The rule's constants for each column of a product.
class Requantizer {
 public:
  // `bias` is float32, or int32 in units of p, or absent. No sum is larger than `largest_sum`.
  Requantizer(float input_scale, std::span<const float> weight_scales, const Tensor& bias,
              const CodeGrid& output, int64_t largest_sum);

  // Whether a sum with its bias may not fit in int32, as beside a dead channel's tiny scale.
  bool is_wide() const { return is_wide_; }
  // Unless it is wide: lets a kernel requantize the columns from `column` on.
  void fill(SumFinish& finish, int64_t column) const;
  // Requantizes sums of any size, of the columns from `column` on.
  void apply(const Kernels& kernels, std::span<const int64_t> sums, int64_t column,
             uint8_t* codes) const;

 private:
  struct WideColumn {
    float unit;
    float bias;
    // The bias in units. If float32 cannot hold even that, the bias is added after scaling.
    double bias_units;
  };

  CodeRange range_;
  bool is_wide_ = false;
  std::vector<float> multipliers_;
  std::vector<int32_t> bias_;
  std::vector<WideColumn> wide_;
};

}  // namespace samebits
