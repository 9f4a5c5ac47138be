// The integer types that codes can have, and how the narrow ones share a byte.
#pragma once
#include <string_view>

#include "samebits/tensor/dtype.h"

namespace samebits {

struct QType {
  std::string_view name;
  int bits;
  // The smallest plain type that holds a code.
  DType unpacked;
  int64_t lowest;
  int64_t highest;

  bool is_signed() const { return lowest < 0; }
  bool is_packed() const { return bits < 8; }
  // The storage that `count` codes take.
  int64_t bytes_for(int64_t count) const;
};

// Throws ValueError for an unknown name.
const QType& qtype_named(std::string_view name);

// Between one code a byte and 4 or 2 bits a code. The first code takes the lowest bits, and unused
// bits of the last byte are zero. Signed codes are sign-extended on the way back.
void pack_codes(const uint8_t* codes, int64_t count, int bits, uint8_t* packed);
void unpack_codes(const uint8_t* packed, int64_t count, int bits, bool is_signed, uint8_t* codes);

}  // namespace samebits
