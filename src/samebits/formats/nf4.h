// NormalFloat4 (Dettmers et al., QLoRA, 2023): quantiles of a normal distribution, from -1 to 1.
#pragma once
#include <array>
#include <cmath>

#include "samebits/formats/format.h"

namespace samebits {

inline constexpr std::array<float, 16> kNf4Values{
    -1.0F,         -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
    -0.091050036F, 0.0F,        0.0795803F,   0.1609302F,  0.2461123F,   0.33791524F,
    0.44070983F,   0.562617F,   0.72295684F,  1.0F};

// Ties go to the lower code.
inline uint8_t nearest_nf4(float x) {
  const float number = std::isnan(x) ? 0 : x;
  uint8_t code = 0;
  for (size_t above = 1; above < kNf4Values.size(); ++above) {
    code += number > (kNf4Values[above - 1] + kNf4Values[above]) / 2 ? 1 : 0;
  }
  return code;
}

inline constexpr CodeTable kNf4Table{kNf4Values, 1, nearest_nf4};

constexpr Format nf4_format() {
  return {"nf4", 4, DType::kUInt8, 0, 15, &kNf4Table, 64, DType::kFloat16};
}

}  // namespace samebits
