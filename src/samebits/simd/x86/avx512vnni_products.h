// The integer products with AVX-512 VNNI.
#pragma once
#include "samebits/simd/x86/avx512.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kInt8TileRows = 6;

using WeightQuads = I32;
using CodeQuad = I32;

inline WeightQuads load_weight_quads(const int8_t* from) { return {_mm512_loadu_si512(from)}; }
template <int64_t Quad>
CodeQuad splat_code_quad(const uint8_t* step) {
  return splat(load_32(step + 4 * Quad));
}
inline I32 add_quad_products(I32 sums, CodeQuad codes, WeightQuads weights) {
#if defined(__AVX512VNNI__) && !defined(__clang__)
  // With the intrinsic, g++ keeps each sum in two types, and spills half a tile in its loop.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.all) : "v"(codes.all), "v"(weights.all));
  return sums;
#else
  return {_mm512_dpbusd_epi32(sums.all, codes.all, weights.all)};
#endif
}

inline constexpr bool kNarrowSumsAre16Bits = false;
inline constexpr bool kNarrowWeightsHave8Bits = true;
inline I32 add_narrow_products(I32 sums, const int8_t* codes, I32 weights) {
  return add_quad_products(sums, weights, splat(load_32(codes)));
}
inline I32 narrow_sums(I32 sums) { return sums; }

inline I32 add_word_products(I32 sums, I32 a, I32 b) {
#if defined(__AVX512VNNI__) && !defined(__clang__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums.all) : "v"(a.all), "v"(b.all));
  return sums;
#else
  return {_mm512_dpwssd_epi32(sums.all, a.all, b.all)};
#endif
}

}  // namespace samebits::SAMEBITS_ISA
