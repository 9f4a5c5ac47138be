// The product of quads on any AArch64 CPU. No instruction multiplies uint8 by int8, so both are
// widened to 16 bits, and one lane of the codes multiplies four columns' weights at a time.
#pragma once
#include "samebits/simd/arm/neon.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr bool kMultipliesSignedCodes = false;

// The 16 columns' weights at each of four depths.
using WeightQuads = Quarters<I16>;

// The four codes from lane First on.
template <int First>
struct CodeQuad {
  int16x8_t eight;
};

inline WeightQuads load_weight_quads(const int8_t* from) {
  const int8x16x4_t depths = vld4q_s8(from);
  return each_quarter(
      [](int8x16_t x) {
        return I16{vmovl_s8(vget_low_s8(x)), vmovl_high_s8(x)};
      },
      Quarters<int8x16_t>{depths.val[0], depths.val[1], depths.val[2], depths.val[3]});
}

// Two neighbouring quads compile to one load.
template <int64_t Quad>
CodeQuad<Quad % 2 * 4> splat_code_quad(const uint8_t* step) {
  return {vreinterpretq_s16_u16(vmovl_u8(vld1_u8(step + Quad / 2 * 8)))};
}

template <int Lane>
[[gnu::always_inline]] inline I32 add_lane_products(I32 sums, int16x8_t codes, I16 weights) {
  return {vmlal_laneq_s16(sums.q0, vget_low_s16(weights.low), codes, Lane),
          vmlal_high_laneq_s16(sums.q1, weights.low, codes, Lane),
          vmlal_laneq_s16(sums.q2, vget_low_s16(weights.high), codes, Lane),
          vmlal_high_laneq_s16(sums.q3, weights.high, codes, Lane)};
}

template <int First>
[[gnu::always_inline]] inline I32 add_quad_products(I32 sums, CodeQuad<First> codes,
                                                    WeightQuads weights) {
  sums = add_lane_products<First>(sums, codes.eight, weights.q0);
  sums = add_lane_products<First + 1>(sums, codes.eight, weights.q1);
  sums = add_lane_products<First + 2>(sums, codes.eight, weights.q2);
  return add_lane_products<First + 3>(sums, codes.eight, weights.q3);
}

inline constexpr bool kNarrowSumsAre16Bits = false;
inline constexpr bool kNarrowWeightsHave8Bits = false;
inline I32 add_narrow_products(I32 sums, const int8_t* codes, I32 weights) {
  const int8x16_t quad = splat_quad(codes);
  const auto add = [=](int32x4_t sum, int32x4_t columns) {
    const int8x16_t bytes = vreinterpretq_s8_s32(columns);
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(bytes), vget_low_s8(quad)),
                                       vmull_high_s8(bytes, quad)));
  };
  return each_quarter(add, sums, weights);
}
inline I32 narrow_sums(I32 sums) { return sums; }

}  // namespace samebits::SAMEBITS_ISA
