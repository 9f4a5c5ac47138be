// Turns the bit planes of panels.h into levels, as unsigned bytes: 2^(levels.bits - 1) is added.
#pragma once
#include "samebits/kernels/matmul/panels.h"

namespace samebits::SAMEBITS_ISA {

// `level_of(index)` gives each of the 16 entries.
template <typename LevelOf>
I32 level_table(const Levels& levels, LevelOf level_of) {
  uint8_t entries[16];
  for (int index = 0; index < 16; ++index) {
    entries[index] = static_cast<uint8_t>(level_of(index) + (1 << (levels.bits - 1)));
  }
  return load_byte_table(entries);
}

// For codes of four bits that are no trellis.
inline I32 level_table(const Levels& levels) {
  return level_table(levels, [&](int code) { return levels.of_code[code]; });
}

// Quad n of a group and quad n + 4, whose codes share their bytes.
struct QuadPair {
  I32 low;
  I32 high;
};

// Decodes a piece of a trellis. Its parities come from earlier panels, at the same place in each.
template <int Bits>
class TrellisDecoder {
 public:
  explicit TrellisDecoder(const TrellisPiece& piece) : words_(piece.words) {
    for (int tap = 0; tap < kTrellisTapCount; ++tap) {
      alignas(64) static constexpr int32_t kZeros[kGroupWords] = {};
      const bool exists = piece.place >= kTrellisTaps[tap];
      earlier_[tap] = exists ? words_ - kTrellisTaps[tap] * piece.groups * kGroupWords : kZeros;
      reach_[tap] = exists ? -1 : 0;
    }
  }

  struct Tables {
    explicit Tables(const Levels& levels)
        : first(level_table(levels, [&](int index) { return entry(levels, index); })),
          second(Bits == 5 ? level_table(levels, [&](int i) { return entry(levels, 16 + i); })
                           : first),
          all_bits(splat_byte((1U << levels.bits) - 1)) {}

    // Under 4 bits, an index has the parity as its bit 3. From 4 on, the tables are for an odd
    // parity, and an even one flips all bits back.
    static int entry(const Levels& levels, int index) {
      const int8_t level = levels.of_code[index % (1 << Bits)];
      return Bits >= 4 || index >= 8 ? -1 - level : level;
    }

    I32 first;
    I32 second;
    I32 all_bits;
  };

  template <int Quad>
  QuadPair pair(int64_t group, const Tables& tables) const {
    const int64_t at = group * kGroupWords;
    const I32 nibbles = indices<Quad>(at);
    const I32 low = nibbles & splat_byte(0x0F);
    const I32 high = shift_right(nibbles, splat(4)) & splat_byte(0x0F);
    const QuadPair found{look_up_bytes(tables.first, low), look_up_bytes(tables.first, high)};
    const auto with_parity = [&](I32 levels, I32 flags) {
      return levels ^ clear_flagged_bytes(flags, tables.all_bits);
    };
    if constexpr (Bits < 4) {
      return found;
    } else if constexpr (Bits == 4) {
      const I32 odd = parities(at, Quad);
      return {with_parity(found.low, shift_left<4>(odd)), with_parity(found.high, odd)};
    } else {
      const auto finish = [&]<int Shift>(Count<Shift>, I32 lower, I32 own) {
        const I32 levels =
            select_bytes(shift_left<Shift>(plane(at, 4)), look_up_bytes(tables.second, own), lower);
        return with_parity(levels, shift_left<Shift>(parities(at, 4)));
      };
      return {finish(Count<7 - Quad>{}, found.low, low),
              finish(Count<3 - Quad>{}, found.high, high)};
    }
  }

 private:
  static constexpr int64_t kGroupWords = int64_t{Bits} * kLanes;

  I32 plane(int64_t at, int64_t vector) const { return load(words_ + at + vector * kLanes); }
  I32 parities(int64_t at, int64_t vector) const {
    const auto tap = [&](int index) {
      return load(earlier_[index] + (at & reach_[index]) + vector * kLanes);
    };
    return tap(0) ^ tap(1) ^ tap(2);
  }

  // The tables' indices for a pair of quads, a nibble each.
  template <int Quad>
  I32 indices(int64_t at) const {
    if constexpr (Bits >= 4) {
      return plane(at, Quad);
    } else {
      const I32 lower = plane(at, Quad % 2);
      const I32 upper = upper_index_bits<Quad % 2>(at);
      return Quad < 2 ? merged(0x33, lower, shift_left<2>(upper))
                      : merged(0x33, shift_right(lower, splat(2)), upper);
    }
  }

  // Bits 2 and 3 of the indices, as a vector of a plane of two bits. At 2 bits, bit 2 is ignored.
  template <int Vector>
  I32 upper_index_bits(int64_t at) const {
    if constexpr (Bits == 2) {
      return parities(at, Vector);
    } else {
      return Vector == 0 ? merged(0x55, plane(at, 2), shift_left<1>(parities(at, 2)))
                         : merged(0x55, shift_right(plane(at, 2), splat(1)), parities(at, 2));
    }
  }

  // Each byte has the bits of `a` that `mask` names, and the others of `b`.
  static I32 merged(uint32_t mask, I32 a, I32 b) { return b ^ ((a ^ b) & splat_byte(mask)); }

  const int32_t* words_;
  const int32_t* earlier_[kTrellisTapCount];
  // All ones, or 0 where the chain has no such link and the same zeros are read again and again.
  int64_t reach_[kTrellisTapCount];
};

// Calls body(Count<bits>) for a trellis' width.
template <typename Body>
void with_trellis_bits(const PackedMatrix& matrix, Body body) {
  with_count<4>(matrix.bits - 1, [&]<int N>(Count<N>) { body(Count<N + 1>{}); });
}

}  // namespace samebits::SAMEBITS_ISA
