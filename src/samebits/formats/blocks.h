// GGUF's types. A block holds the codes of neighbouring weights of a row, and their parameters too:
//
//   weight = (scale * multiplier) * what the code stands for + minimum * minimum's multiplier
//
// A block has one float16 scale, and may have a float16 minimum. If it is longer than one group,
// each group has small integers that multiply the two.
#pragma once
#include <array>
#include <numeric>
#include <optional>
#include <vector>

#include "samebits/formats/integers.h"

namespace samebits {

// Each of `count` elements has `bits` of its bits, from bit `position` on, in a byte of its own.
struct BitRun {
  int first;
  int count;
  int byte;
  int shift;
  int bits;
  int position;
};

// Where a block has a list of small integers. Each is (its bits ^ flip) - offset.
struct BlockField {
  constexpr BlockField with(const BitRun& run) const {
    BlockField field = *this;
    field.all_runs[field.run_count++] = run;
    return field;
  }
  // Some bits of every element. They fill `width` bytes, first the lowest bits of each and then the
  // higher ones, before they go on to the next bytes.
  constexpr BlockField with_plane(int byte, int bits, int width, int position = 0) const {
    BlockField field = *this;
    for (int run = 0; run < count / width; ++run) {
      field = field.with(
          {run * width, width, byte + run * bits / 8 * width, run * bits % 8, bits, position});
    }
    return field;
  }
  std::span<const BitRun> runs() const { return std::span(all_runs).first(run_count); }

  int count = 0;
  int flip = 0;
  int offset = 0;
  std::array<BitRun, 34> all_runs = {};
  int run_count = 0;
};

struct Blocks {
  bool has_minimum() const { return minimum_at.has_value(); }
  bool has_multipliers() const { return multipliers.count > 0; }
  int64_t size() const { return codes.count; }
  // What each code stands for, in ascending order.
  std::vector<float> meanings() const {
    std::vector<float> all(code_format.highest + 1);
    std::iota(all.begin(), all.end(), has_minimum() ? 0.0F : -static_cast<float>(all.size()) / 2);
    const CodeTable* table = code_format.table;
    return table != nullptr ? std::vector(table->values.begin(), table->values.end()) : all;
  }

  int64_t bytes;
  // The codes by themselves. Unless there is a minimum, the middle code of integers stands for 0.
  Format code_format;
  BlockField codes;
  int scale_at = 0;
  std::optional<int> minimum_at = {};
  // They lie from -multipliers.offset to highest_multiplier.
  BlockField multipliers = {};
  int highest_multiplier = 1;
  // These are stored negated.
  BlockField minimum_multipliers = {};
};

inline constexpr std::array<int8_t, 16> kIq4Levels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                   1,    13,   25,  38,  53,  69,  89,  113};
inline constexpr std::array<float, 16> kIq4Values = [] {
  std::array<float, 16> values{};
  std::copy(kIq4Levels.begin(), kIq4Levels.end(), values.begin());
  return values;
}();
inline constexpr CodeTable kIq4Table{kIq4Values, 127, nearest_in<kIq4Values>};
inline constexpr Levels kIq4{kIq4Levels.data(), 8, 1, false};
inline constexpr Format kIq4Codes{.name = "iq4",
                                  .bits = 4,
                                  .unpacked = DType::kUInt8,
                                  .highest = 15,
                                  .table = &kIq4Table,
                                  .levels = &kIq4};

constexpr BlockField short_nibbles(int byte) { return BlockField{32}.with_plane(byte, 4, 16); }

// Q4_K and Q5_K have four multipliers of six bits whole, and the other four in the gaps.
constexpr Blocks with_six_bit_multipliers(int64_t bytes, int bits, const BlockField& codes) {
  const auto field = [](int byte, int shift) {
    return BlockField{8}
        .with({0, 4, byte, 0, 6, 0})
        .with({4, 4, 12, shift, 4, 0})
        .with({4, 4, byte, 6, 2, 4});
  };
  return {bytes, unsigned_format("codes", bits), codes, 0, 2, field(4, 0), 63, field(8, 4)};
}

inline constexpr Blocks kQ4Zero{18, unsigned_format("codes", 4), short_nibbles(2)};
inline constexpr Blocks kQ4One{20, unsigned_format("codes", 4), short_nibbles(4), 0, 2};
inline constexpr Blocks kQ5Zero{22, unsigned_format("codes", 5),
                                short_nibbles(6).with_plane(2, 1, 1, 4)};
inline constexpr Blocks kQ5One{24, unsigned_format("codes", 5),
                               short_nibbles(8).with_plane(4, 1, 1, 4), 0, 2};
inline constexpr Blocks kQ8Zero{34, unsigned_format("codes", 8),
                                BlockField{32, 0x80}.with_plane(2, 8, 32)};
inline constexpr Blocks kQ4K =
    with_six_bit_multipliers(144, 4, BlockField{256}.with_plane(16, 4, 32));
inline constexpr Blocks kQ5K = with_six_bit_multipliers(
    176, 5, BlockField{256}.with_plane(48, 4, 32).with_plane(16, 1, 32, 4));
inline constexpr Blocks kQ6K{210,
                             unsigned_format("codes", 6),
                             BlockField{256}.with_plane(0, 4, 64).with_plane(128, 2, 32, 4),
                             208,
                             {},
                             BlockField{16, 0x80, 128}.with_plane(192, 8, 16),
                             127};
inline constexpr Blocks kIq4Nl{18, kIq4Codes, short_nibbles(2)};
inline constexpr Blocks kIq4Xs{
    136, kIq4Codes, BlockField{256}.with_plane(8, 4, 16),
    0,   {},        BlockField{8, 0, 32}.with_plane(4, 4, 1).with_plane(2, 2, 1, 4),
    31};

constexpr Format block_format(std::string_view name, const Blocks& blocks) {
  Format format = blocks.code_format;
  format.name = name;
  format.table = nullptr;
  format.group_size = blocks.codes.count / std::max(blocks.multipliers.count, 1);
  format.blocks = &blocks;
  return format;
}

}  // namespace samebits
