// The product of quads by Arm's sdot, which takes int8 on both sides.
#pragma once
#include "samebits/simd/arm/neon.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr bool kMultipliesSignedCodes = true;

using WeightQuads = Quarters<int8x16_t>;

// The instruction picks its quad out of a register of four.
template <int64_t Quad>
struct CodeQuad {
  int8x16_t step;
};

inline WeightQuads load_weight_quads(const int8_t* from) {
  return {vld1q_s8(from), vld1q_s8(from + 16), vld1q_s8(from + 32), vld1q_s8(from + 48)};
}

// Flipping the top bit subtracts 128. A step's four quads compile to one load and one flip.
template <int64_t Quad>
CodeQuad<Quad> splat_code_quad(const uint8_t* step) {
  return {vreinterpretq_s8_u8(veorq_u8(vld1q_u8(step), vdupq_n_u8(0x80)))};
}

template <int64_t Quad>
I32 add_quad_products(I32 sums, CodeQuad<Quad> codes, WeightQuads weights) {
  const auto dot = [=](int32x4_t sum, int8x16_t columns) {
    // With the intrinsic, g++ 12 copies sums from register to register inside the loop.
    asm("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(columns), "w"(codes.step), "i"(Quad));
    return sum;
  };
  return each_quarter(dot, sums, weights);
}

inline constexpr bool kNarrowSumsAre16Bits = false;
inline constexpr bool kNarrowWeightsHave8Bits = false;
inline I32 add_narrow_products(I32 sums, const int8_t* codes, I32 weights) {
  const auto as_bytes = [](int32x4_t columns) { return vreinterpretq_s8_s32(columns); };
  return add_quad_products(sums, CodeQuad<0>{splat_quad(codes)}, each_quarter(as_bytes, weights));
}
inline I32 narrow_sums(I32 sums) { return sums; }

}  // namespace samebits::SAMEBITS_ISA
