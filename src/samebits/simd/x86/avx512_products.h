// The integer products with AVX-512 but no VNNI, as on Skylake. avx2_products.h has the same ones.
#pragma once
#include "samebits/simd/x86/avx512.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kInt8TileRows = 4;

inline I32 byte_pair_products(I32 bytes, I32 signed_bytes) {
  return {_mm512_maddubs_epi16(bytes.all, signed_bytes.all)};
}
inline I32 word_pair_products(I32 a, I32 b) { return {_mm512_madd_epi16(a.all, b.all)}; }
inline I32 high_bytes(I32 words) { return {_mm512_srli_epi16(words.all, 8)}; }

inline void add_words(I32& sums, I32 x) {
  asm volatile("vpaddw %1, %0, %0" : "+v"(sums.all) : "v"(x.all));
}
inline void add_doubles(I32& sums, I32 x) {
  asm volatile("vpaddd %1, %0, %0" : "+v"(sums.all) : "v"(x.all));
}

inline constexpr bool kNarrowSumsAre16Bits = true;
inline constexpr bool kNarrowWeightsHave8Bits = false;
inline I32 add_narrow_products(I32 sums, const int8_t* codes, I32 weights) {
  sums.all = _mm512_add_epi16(sums.all, byte_pair_products(weights, splat(load_32(codes))).all);
  asm("" : "+v"(sums.all));  // keeps g++ from regrouping the additions
  return sums;
}
inline I32 narrow_sums(I32 sums) { return word_pair_products(sums, splat(0x00010001)); }

inline void keep_order(I32& sums) { asm("" : "+v"(sums.all)); }

inline I32 add_word_products(I32 sums, I32 a, I32 b) {
  add_doubles(sums, word_pair_products(a, b));
  return sums;
}

}  // namespace samebits::SAMEBITS_ISA
