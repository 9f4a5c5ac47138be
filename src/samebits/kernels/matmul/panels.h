// The default layout of a PackedMatrix, and how to read it. packing.h writes it.
//
// A panel holds 16 columns, one in each lane of a vector, and the last is padded with zeros. A quad
// is a vector whose lanes each hold four consecutive codes of their column, a byte each.
//
//   floats   [panel][depth][16]
//   kInt8    [panel][16] sums of the columns, then [panel][quad], then the backend's own notes
//   kCodes   [panel][group][bits] vectors, which hold a group's eight quads as bit planes
//   trellis  [chain of 64 panels][slice of 8 groups][panel][group][bits], as kCodes otherwise
//
// A trellis reads each group again for three later panels. In slices, it is then still in the
// first-level cache, which doubles the speed of reading from memory.
//
// A code of kCodes is stored less its format's lowest. Its bits are split into planes of 8, 4, 2
// and 1 bits, the widest for the lowest bits: 6 bits are a plane of 4 and a plane of 2. A plane of
// w bits is w vectors, and has quad q in vector q % w, from bit q / w * w of each byte on.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int64_t kQuad = 4;
inline constexpr int64_t kQuadBytes = kQuad * kPanelColumns;
// The int8 product's loop is unrolled by a step, so kInt8 panels are padded to whole steps.
inline constexpr int64_t kQuadsPerStep = kInt8Step / kQuad;
inline constexpr int kGroupQuads = kGroupDepth / kQuad;
inline constexpr int64_t kChainPanels = kTrellisOutputs / kPanelColumns;
inline constexpr int64_t kSliceGroups = 8;

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

inline F32 load_weights(const float* from) { return load(from); }
inline F32 load_weights(const Half* from) { return load_halves(&from->bits); }
inline F32 load_weights(const BFloat* from) { return from_bits(shift_left<16>(load(&from->bits))); }

inline I32 splat_byte(uint32_t byte) { return splat(static_cast<int32_t>(byte * 0x01010101U)); }

inline int64_t quads_of(const PackedMatrix& matrix) {
  return (matrix.depth + kInt8Step - 1) / kInt8Step * kQuadsPerStep;
}
inline int64_t groups_of(const PackedMatrix& matrix) {
  return (matrix.depth + kGroupDepth - 1) / kGroupDepth;
}

inline int64_t panel_bytes(const PackedMatrix& matrix) {
  const int64_t depth = matrix.kind == WeightKind::kInt8    ? quads_of(matrix) * kQuad
                        : matrix.kind == WeightKind::kCodes ? groups_of(matrix) * kGroupDepth
                                                            : matrix.depth;
  return depth * kPanelColumns * matrix.bits / 8;
}

inline int64_t panel_offset(const PackedMatrix& matrix, int64_t panel) {
  const int64_t sums = matrix.kind == WeightKind::kInt8 ? vectors_for(matrix.columns) : 0;
  return sums * kQuadBytes + panel * panel_bytes(matrix);
}

template <typename T>
T* panel_of(const PackedMatrix& matrix, int64_t panel) {
  return reinterpret_cast<T*>(static_cast<char*>(matrix.data) + panel_offset(matrix, panel));
}
inline bool is_trellis(const PackedMatrix& matrix) {
  return matrix.levels != nullptr && matrix.levels->is_trellis;
}

// One panel's part of a trellis' slice. The chain's other panels lie before and after it.
struct TrellisPiece {
  // `first_group` is a multiple of kSliceGroups.
  TrellisPiece(const PackedMatrix& matrix, int64_t panel, int64_t first_group)
      : place(panel & (kChainPanels - 1)),
        groups(smaller(kSliceGroups, groups_of(matrix) - first_group)) {
    const int64_t chain = panel - place;
    const int64_t panels = smaller(kChainPanels, vectors_for(matrix.columns) - chain);
    const int64_t before = chain * groups_of(matrix) + first_group * panels + place * groups;
    words = static_cast<int32_t*>(matrix.data) + before * matrix.bits * kLanes;
  }

  int64_t place;  // in its chain
  int64_t groups;
  int32_t* words;
};

// The bit planes of a group of kCodes.
inline int32_t* group_words(const PackedMatrix& matrix, int64_t panel, int64_t group) {
  const int64_t first = is_trellis(matrix) ? group / kSliceGroups * kSliceGroups : 0;
  int32_t* words = is_trellis(matrix) ? TrellisPiece(matrix, panel, first).words
                                      : panel_of<int32_t>(matrix, panel);
  return words + (group - first) * matrix.bits * kLanes;
}

inline int32_t* column_sums_of(const PackedMatrix& matrix) {
  return static_cast<int32_t*>(matrix.data);
}

// `at` is a position in the matrix's arrays of parameters.
inline F32 load_scales(const PackedMatrix& matrix, int64_t at) {
  return matrix.half_scales != nullptr ? load_halves(matrix.half_scales + at)
                                       : load(matrix.scales + at);
}
// A parameter of one or two levels. `tile` counts through all panels.
inline F32 load_multiplied(const uint16_t* halves, const int8_t* multipliers, int64_t tile,
                           int64_t tile_size) {
  const uint64_t block = static_cast<uint64_t>(tile * tile_size) / kBlockDepth;
  return multipliers == nullptr
             ? load_halves(halves + tile * kLanes)
             : load_halves(halves + block * kLanes) * to_float(load(multipliers + tile * kLanes));
}
inline F32 load_zero_points(const PackedMatrix& matrix, int64_t at, int bits) {
  return matrix.zero_points != nullptr ? to_float(load(matrix.zero_points + at))
                                       : splat(static_cast<float>(1 << (bits - 1)));
}
// The bits of the unsigned integers that a product multiplies by: the codes, or their levels.
inline int integer_bits(const PackedMatrix& matrix) {
  return matrix.levels != nullptr ? matrix.levels->bits : matrix.bits;
}

// One quad of a group, from its planes of `Width` bits and fewer.
template <int Bits, int Quad, int Width = 8>
I32 load_quad(const int32_t* group) {
  if constexpr ((Bits & Width) == 0) {
    return load_quad<Bits, Quad, Width / 2>(group);
  } else {
    // The wider planes hold this many bits of each code, in this many vectors.
    constexpr int kBefore = Bits & -(2 * Width);
    constexpr int kShift = Quad / Width * Width - kBefore;
    I32 plane = load(group + int64_t{kBefore + Quad % Width} * kLanes);
    if constexpr (kShift > 0) {
      plane = shift_right(plane, splat(kShift));
    } else if constexpr (kShift < 0) {
      plane = shift_left<-kShift>(plane);
    }
    plane = plane & splat_byte(((1U << Width) - 1) << kBefore);
    if constexpr (kBefore + Width < Bits) {
      plane = plane | load_quad<Bits, Quad, Width / 2>(group);
    }
    return plane;
  }
}

}  // namespace samebits::SAMEBITS_ISA
