// Spreads codes of 4 or 2 bits over a vector's lanes. These are templates so that an instruction
// set's own overloads win over them.
#pragma once
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

template <typename T>
T load_unaligned(const uint8_t* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

template <int Bits, typename Integers>
F32 low_bits_to_float(Integers x) {
  return to_float(x & splat((1 << Bits) - 1));
}

// Each of 16 nibbles at the low end of a lane, in the order that `unscatter_nibbles` undoes.
template <typename Byte>
I32 scatter_nibbles(const Byte* from) {
  static constexpr int32_t kShifts[kLanes] = {0, 4, 8, 12, 16, 20, 24, 28,
                                              0, 4, 8, 12, 16, 20, 24, 28};
  return shift_right(splat_halves(load_unaligned<int32_t>(from), load_unaligned<int32_t>(from + 4)),
                     load(kShifts));
}
template <typename Floats>
Floats unscatter_nibbles(Floats x) {
  return x;
}

// 16 codes, which take 2 x Bits bytes, in the order that `in_stored_order` undoes.
template <int Bits>
F32 load_codes(const uint8_t* from) {
  if constexpr (Bits == 8) {
    return to_float(load(from));
  } else if constexpr (Bits == 4) {
    return low_bits_to_float<Bits>(scatter_nibbles(from));
  } else {
    static constexpr int32_t kShifts[kLanes] = {0,  2,  4,  6,  8,  10, 12, 14,
                                                16, 18, 20, 22, 24, 26, 28, 30};
    return low_bits_to_float<Bits>(
        shift_right(splat(load_unaligned<int32_t>(from)), load(kShifts)));
  }
}

template <int Bits>
F32 in_stored_order(F32 x) {
  return Bits == 4 ? unscatter_nibbles(x) : x;
}

}  // namespace samebits::SAMEBITS_ISA
