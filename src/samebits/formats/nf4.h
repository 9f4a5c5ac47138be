// NormalFloat4 (Dettmers et al., QLoRA, 2023): quantiles of a normal distribution, from -1 to 1.
#pragma once
#include <array>

#include "samebits/formats/format.h"

namespace samebits {

inline constexpr std::array<float, 16> kNf4Values{
    -1.0F,         -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
    -0.091050036F, 0.0F,        0.0795803F,   0.1609302F,  0.2461123F,   0.33791524F,
    0.44070983F,   0.562617F,   0.72295684F,  1.0F};

inline constexpr CodeTable kNf4Table{kNf4Values, 1, nearest_in<kNf4Values>};

constexpr Format nf4_format() {
  return {"nf4", 4, DType::kUInt8, 0, 15, &kNf4Table, 64, DType::kFloat16};
}

}  // namespace samebits
