// The products of quads by Arm's usdot, which takes uint8 and int8 as x86 does.
#pragma once
#include "samebits/simd/arm/neon.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr bool kMultipliesSignedCodes = false;
inline constexpr bool kNarrowSumsAre16Bits = false;
inline constexpr bool kNarrowWeightsHave8Bits = true;

inline I32 add_narrow_products(I32 sums, const int8_t* codes, I32 weights) {
  return each_quarter(
      [quad = splat_quad(codes)](int32x4_t sum, int32x4_t columns) {
        return vusdotq_s32(sum, vreinterpretq_u8_s32(columns), quad);
      },
      sums, weights);
}
inline I32 narrow_sums(I32 sums) { return sums; }

}  // namespace samebits::SAMEBITS_ISA
