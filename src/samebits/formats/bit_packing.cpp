// Moves eight codes at once, as the bytes of a 64-bit word. Each of three steps joins or parts the
// two halves of every 16-bit, 32-bit or 64-bit field.
#include <array>
#include <bit>
#include <cstring>

#include "samebits/base/checked.h"
#include "samebits/formats/format.h"

namespace samebits {

namespace {

static_assert(std::endian::native == std::endian::little, "samebits assumes little-endian words");

// The lowest `bits` bits of every field of `width` bits.
constexpr uint64_t low_bits(int bits, int width) {
  return ((uint64_t{1} << bits) - 1) * (UINT64_MAX / (UINT64_MAX >> (64 - width)));
}

template <int Bits, int Half>
uint64_t join_halves(uint64_t word) {
  constexpr uint64_t kMask = low_bits(Bits, 2 * Half);
  return (word & kMask) | (word >> Half & kMask) << Bits;
}

template <int Bits, int Half>
uint64_t part_halves(uint64_t word) {
  constexpr uint64_t kMask = low_bits(Bits, 2 * Half);
  return (word & kMask) | (word >> Bits & kMask) << Half;
}

// Calls body(first code, number of codes) for each word, with a constant number where it can.
template <typename Body>
[[gnu::flatten]] void for_each_word(int64_t count, Body body) {
  int64_t at = 0;
  for (; at + 8 <= count; at += 8) {
    body(at, 8);
  }
  if (at < count) {
    body(at, count - at);
  }
}

template <int Bits>
void pack(const uint8_t* codes, int64_t count, uint8_t* packed) {
  for_each_word(count, [=](int64_t at, int64_t size) {
    uint64_t word = 0;
    std::memcpy(&word, codes + at, size);
    word = join_halves<4 * Bits, 32>(join_halves<2 * Bits, 16>(join_halves<Bits, 8>(word)));
    std::memcpy(packed + (at >> 3) * Bits, &word, ceil_div(size * Bits, 8));
  });
}

template <int Bits>
void unpack(const uint8_t* packed, int64_t count, bool is_signed, uint8_t* codes) {
  const uint64_t signs = is_signed ? low_bits(1, 8) << (Bits - 1) : 0;
  for_each_word(count, [=](int64_t at, int64_t size) {
    uint64_t word = 0;
    std::memcpy(&word, packed + (at >> 3) * Bits, ceil_div(size * Bits, 8));
    word = part_halves<Bits, 8>(part_halves<2 * Bits, 16>(part_halves<4 * Bits, 32>(word)));
    word |= (word & signs) * ((1 << (9 - Bits)) - 1);
    std::memcpy(codes + at, &word, size);
  });
}

}  // namespace

void pack_codes(const uint8_t* codes, int64_t count, int bits, uint8_t* packed) {
  constexpr std::array kByBits{pack<2>, pack<3>, pack<4>, pack<5>, pack<6>, pack<7>};
  kByBits.at(bits - 2)(codes, count, packed);
}

void unpack_codes(const uint8_t* packed, int64_t count, int bits, bool is_signed, uint8_t* codes) {
  constexpr std::array kByBits{unpack<2>, unpack<3>, unpack<4>, unpack<5>, unpack<6>, unpack<7>};
  kByBits.at(bits - 2)(packed, count, is_signed, codes);
}

}  // namespace samebits
