// Reads the weights of any packed matrix, for the kernels that have no loop for its format.
#pragma once
#include "samebits/kernels/matmul/levels.h"

namespace samebits::SAMEBITS_ISA {

// Gives the quads of one kCodes panel of any width. It unpacks a whole group at a time.
class QuadReader {
 public:
  // Without `levels` it gives the codes themselves.
  QuadReader(const PackedMatrix& matrix, int64_t panel, const Levels* levels)
      : matrix_(matrix), panel_(panel), levels_(levels) {}

  // A quad past the panel's end has arbitrary codes.
  I32 operator()(uint64_t quad) {
    if (const auto group = static_cast<int64_t>(quad / kGroupQuads); group != group_) {
      group_ = group;
      unpack(smaller(group, groups_of(matrix_) - 1));
    }
    return load(quads_[quad % kGroupQuads]);
  }

 private:
  [[gnu::noinline, gnu::flatten]] void unpack(int64_t group) {
    if (levels_ != nullptr && is_trellis(matrix_)) {
      return with_trellis_bits(matrix_, [&]<int Bits>(Count<Bits>) {
        const TrellisDecoder<Bits> decoder({matrix_, panel_, group - group % kSliceGroups});
        const typename TrellisDecoder<Bits>::Tables tables(*levels_);
        unrolled<kGroupQuads / 2>([&]<int Quad>(Count<Quad>) {
          const QuadPair pair = decoder.template pair<Quad>(group % kSliceGroups, tables);
          store(quads_[Quad], pair.low);
          store(quads_[Quad + kGroupQuads / 2], pair.high);
        });
      });
    }
    const int32_t* words = group_words(matrix_, panel_, group);
    with_count<8>(matrix_.bits, [&]<int Bits>(Count<Bits>) {
      unrolled<kGroupQuads>(
          [&]<int Quad>(Count<Quad>) { store(quads_[Quad], load_quad<Bits, Quad>(words)); });
    });
    if (levels_ != nullptr) {
      const I32 table = level_table(*levels_);
      for (int32_t* quad : quads_) {
        store(quad, look_up_bytes(table, load(quad)));
      }
    }
  }

  alignas(64) int32_t quads_[kGroupQuads][kLanes];
  const PackedMatrix& matrix_;
  int64_t panel_;
  const Levels* levels_;
  int64_t group_ = -1;
};

// Calls body(k, a panel's 16 dequantized weights at depth k), for ascending k. Not for kInt8.
template <typename Body>
void for_each_weight(const PackedMatrix& matrix, int64_t panel, Body body) {
  const int64_t depth = matrix.depth;
  const auto read_floats = [&](const auto* weights) {
    for (int64_t k = 0; k < depth; ++k) {
      body(k, load_weights(weights + k * kLanes));
    }
  };
  switch (matrix.kind) {
    case WeightKind::kFloat32:
      return read_floats(panel_of<float>(matrix, panel));
    case WeightKind::kFloat16:
      return read_floats(panel_of<Half>(matrix, panel));
    case WeightKind::kBFloat16:
      return read_floats(panel_of<BFloat>(matrix, panel));
    default:
      break;
  }
  QuadReader quads(matrix, panel, matrix.values != nullptr ? nullptr : matrix.levels);
  // `value_of(codes, zero points)` reads the lowest byte of each lane.
  const auto read_codes = [&](auto value_of) {
    for (int64_t k = 0, at = panel * matrix.tiles * kLanes; k < depth; at += kLanes) {
      const auto of_tile = [&](const uint16_t* halves, const int8_t* multipliers) {
        return load_multiplied(halves, multipliers, at / kLanes, matrix.tile_size);
      };
      const F32 scales = matrix.multipliers != nullptr
                             ? of_tile(matrix.half_scales, matrix.multipliers)
                             : load_scales(matrix, at);
      const bool has_minimums = matrix.half_minimums != nullptr;
      const F32 zero_points =
          has_minimums ? splat(0.0F) : load_zero_points(matrix, at, integer_bits(matrix));
      const F32 minimums =
          has_minimums ? of_tile(matrix.half_minimums, matrix.minimum_multipliers) : zero_points;
      for (const int64_t end = smaller(depth, k + matrix.tile_size); k < end; ++k) {
        const I32 codes = shift_right(quads(k / kQuad), splat(static_cast<int32_t>(k % kQuad * 8)));
        const F32 scaled = value_of(codes, zero_points) * scales;
        body(k, has_minimums ? scaled + minimums : scaled);
      }
    }
  };
  if (matrix.values == nullptr) {
    read_codes([](I32 codes, F32 zeros) { return to_float(codes & splat(0xFF)) - zeros; });
  } else if (matrix.bits == 4) {
    read_codes([table = load(matrix.values)](I32 codes, F32) { return look_up(table, codes); });
  } else {
    // The bits go to the same fields of a float32, and a power of two makes up for the two biases.
    const F32 power = splat(matrix.values[1 << matrix.mantissa_bits] * 0x1p126F);
    read_codes([power, shift = splat(matrix.mantissa_bits + 2)](I32 codes, F32) {
      const I32 sign = shift_left<24>(codes) & splat(INT32_MIN);
      return from_bits(sign | shift_right(shift_left<25>(codes), shift)) * power;
    });
  }
}

}  // namespace samebits::SAMEBITS_ISA
