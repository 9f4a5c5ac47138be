// Trellis codes, for a matrix whose rows each have one scale and are about normally distributed.
//
// A code of n bits picks one of 2^n levels, and its parity picks that level or its mirror image,
// -1 - level. The parity costs no bit: it is the sum of the top bits of three codes in earlier rows
// of the same column (kTrellisTaps). So there are twice as many levels as codes, and a search over
// each column finds a sequence with 0.7 to 0.8 times the squared error of the best fixed table.
#pragma once
#include <array>

#include "samebits/formats/format.h"

namespace samebits {

// `Sizes` are the levels from 0 up, found by minimizing the error on normally distributed values.
template <int Bits, int LevelBits, int8_t... Sizes>
struct Trellis {
  // The codes take every second level in ascending order, with their top bit alternating.
  static constexpr std::array<int8_t, 1 << Bits> kOfCode = [] {
    constexpr std::array<int8_t, 1 << Bits> kSizes{Sizes...};
    std::array<int8_t, 1 << Bits> levels{};
    for (int rank = 0; rank < 1 << Bits; ++rank) {
      const int place = 2 * rank - (1 << Bits);
      levels[rank % 2 << (Bits - 1) | rank / 2] =
          static_cast<int8_t>(place < 0 ? -1 - kSizes[-1 - place] : kSizes[place]);
    }
    return levels;
  }();
  static constexpr Levels kLevels{kOfCode.data(), LevelBits, 1, true};

  static constexpr Format format(std::string_view name) {
    Format format{name, Bits, DType::kUInt8, 0, (1 << Bits) - 1};
    format.levels = &kLevels;
    return format;
  }
};

using Trellis2 = Trellis<2, 5, 2, 3, 8, 14>;
using Trellis3 = Trellis<3, 6, 1, 3, 6, 8, 12, 16, 22, 31>;
using Trellis4 = Trellis<4, 7, 1, 2, 5, 6, 9, 10, 13, 15, 18, 21, 24, 28, 33, 38, 45, 57>;
using Trellis5 = Trellis<5, 7, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 17, 18, 19, 20,
                         22, 23, 25, 27, 29, 31, 33, 36, 39, 43, 49, 58>;

// The standard deviation, in levels, for which a trellis' levels were chosen.
inline float trellis_deviation(const Format& format) {
  return std::array{7.87F, 12.54F, 18.83F, 16.88F}.at(format.bits - 2);
}

// How many rows before a code's own each of the codes lies that make its parity.
constexpr int64_t trellis_distance(int tap) { return tap * kPanelColumns; }

}  // namespace samebits
