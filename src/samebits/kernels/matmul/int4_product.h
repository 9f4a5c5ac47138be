// The product of int4 weights with int8 activations, both scaled in groups of 32. A group's sum is
// exact, and the groups meet in one ascending chain of fused multiply-adds.
#pragma once
#include "samebits/kernels/matmul/int8_finish.h"
#include "samebits/kernels/quantize.h"

namespace samebits::SAMEBITS_ISA {

// Up to this many rows read the nibbles in place. More repay unpacking them once.
inline constexpr int kRowsInPlace = 2;
// With registers for bundles, half a tile leaves room to hold the float sums too.
inline constexpr bool kHoldsSums = kBundleVectors > 1;
inline constexpr int kInt4TileRows = kHoldsSums ? kInt8TileRows / 2 : kInt8TileRows;
// As many groups as fill 16 KiB once they are unpacked.
inline constexpr int64_t kUnpackedGroups = 32 / kInt8TilePanels;
// A panel's group is this many vectors of nibbles, and twice as many of bytes.
inline constexpr int64_t kGroupVectors = 4;
inline constexpr int64_t kGroupWords = kGroupVectors * kLanes;
inline constexpr int64_t kWordsAhead = 512;
inline constexpr int64_t kScalesAhead = 256;
// What a wide tile fetches ahead would crowd the first-level cache, so it goes to the second.
inline constexpr int kNibbleLocality = kBundleVectors > 1 ? 2 : 3;

[[gnu::flatten]] inline void quantize_groups(const float* input, int64_t groups, int8_t* codes,
                                             GroupParameters* parameters) {
  constexpr float kHalfRange = UINT8_MAX / 2.0F;
  const F32 zero = splat(0.0F);
  // Two loops, so that one group's divisions need not wait for another's codes.
  for (int64_t group = 0; group < groups; ++group) {
    const F32 first = load(input + group * kInt4Group);
    const F32 second = load(input + group * kInt4Group + kLanes);
    const float exact = reduce_max(max(abs(first), abs(second))) / kHalfRange;
    const float poison = reduce_add(nan_unless_finite(first) + nan_unless_finite(second));
    parameters[group].scale = (exact < kSmallestScale ? 1 : exact) + poison;
  }
  for (int64_t group = 0; group < groups; ++group) {
    const F32 inverse = splat(1 / parameters[group].scale);
    const auto convert = [&](int64_t at) {
      return quantize_lanes(load(input + group * kInt4Group + at), inverse, zero,
                            splat(float{INT8_MIN}), splat(float{INT8_MAX}));
    };
    const I32 first = convert(0);
    const I32 second = convert(kLanes);
    store_bytes(reinterpret_cast<uint8_t*>(codes) + group * kInt4Group, first, second, 0);
    parameters[group].negated_sum = 0 - reduce_add(to_float(first + second));
  }
}

inline I32 low_nibbles(I32 bytes) { return bytes & splat(0x0F0F0F0F); }
inline I32 high_nibbles(I32 bytes) { return low_nibbles(shift_right(bytes, splat(4))); }

// Groups of some neighbouring panels, as they are stored.
struct StoredGroups {
  template <int Quad>
  I32 weights(int64_t panel, int64_t group) const {
    const int32_t* words =
        product.nibbles + index(panel, group) * kGroupWords + Quad % kGroupVectors * kLanes;
    if constexpr (Quad < kGroupVectors) {
      const int64_t next = fetched(panel, group) * kGroupWords + int64_t{Quad} * kLanes;
      __builtin_prefetch(product.nibbles + next + kWordsAhead, 0, kNibbleLocality);
      return low_nibbles(load(words));
    } else {
      return high_nibbles(load(words));
    }
  }
  F32 scales(int64_t panel, int64_t group) const {
    const int64_t at = index(panel, group) * kLanes;
    if (product.half_scales != nullptr) {
      __builtin_prefetch(product.half_scales + fetched(panel, group) * kLanes + kScalesAhead);
    }
    return product.half_scales != nullptr ? load_halves(product.half_scales + at)
                                          : load(product.scales + at);
  }
  F32 zero_points(int64_t panel, int64_t group) const {
    return product.zero_points != nullptr
               ? to_float(load(product.zero_points + index(panel, group) * kLanes))
               : splat(float{kNibbleOffset});
  }
  int64_t index(int64_t panel, int64_t group) const {
    return (first_panel + panel) * product.groups + first_group + group;
  }
  // A tile reads its panels side by side, but fetches what follows them as one stream.
  int64_t fetched(int64_t panel, int64_t group) const {
    return (first_panel + kInt8TilePanels - 1) * product.groups +
           (first_group + group) * kInt8TilePanels + panel;
  }

  const Int4Product& product;
  int64_t first_panel;
  int64_t first_group;
};

// The same, with a byte for each weight and floats for the rest.
struct UnpackedGroups {
  template <int Quad>
  I32 weights(int64_t panel, int64_t group) const {
    return load(groups[group][panel].words[Quad]);
  }
  F32 scales(int64_t panel, int64_t group) const { return load(groups[group][panel].scales); }
  F32 zero_points(int64_t panel, int64_t group) const {
    return load(groups[group][panel].zero_points);
  }

  struct alignas(64) Group {
    int32_t words[2 * kGroupVectors][kLanes];
    float scales[kLanes];
    float zero_points[kLanes];
  };
  Group groups[kUnpackedGroups][kInt8TilePanels];
};

// Calls body(Count<quad>) for a group's quads, each beside the one that shares its bytes.
template <typename Body>
void for_each_quad(Body body) {
  body(Count<0>{});
  body(Count<4>{});
  body(Count<1>{});
  body(Count<5>{});
  body(Count<2>{});
  body(Count<6>{});
  body(Count<3>{});
  body(Count<7>{});
}

[[gnu::flatten]] inline void unpack_groups(const StoredGroups stored, int64_t panels,
                                           int64_t groups, UnpackedGroups& to) {
  for (int64_t panel = 0; panel < panels; ++panel) {
    for (int64_t group = 0; group < groups; ++group) {
      UnpackedGroups::Group& own = to.groups[group][panel];
      for_each_quad([&]<int Quad>(Count<Quad>) {
        store(own.words[Quad], stored.weights<Quad>(panel, group));
      });
      store(own.scales, stored.scales(panel, group));
      store(own.zero_points, stored.zero_points(panel, group));
    }
  }
}

struct Int4Tile {
  const int8_t* codes;
  const GroupParameters* parameters;
  int64_t row_groups;
  int64_t groups;
  float* sums;  // [rows][kInt8TileWidth]
};

template <int Rows, int Panels, typename Groups>
[[gnu::noinline, gnu::flatten]] void int4_tile(const Int4Tile job, const Groups& source) {
  const auto sums_at = [=](int i) {
    return job.sums + i / Panels * kInt8TileWidth + i % Panels * kPanelColumns;
  };
  F32 held[Rows * Panels];
  unrolled<kHoldsSums ? Rows * Panels : 0>([&]<int I>(Count<I>) { held[I] = load(sums_at(I)); });
  for (int64_t group = 0; group < job.groups; ++group) {
    I32 tile[Rows][Panels];
    for_each_quad([&]<int Quad>(Count<Quad>) {
      I32 weights[Panels];
      unrolled<Panels>([&]<int Panel>(Count<Panel>) {
        weights[Panel] = source.template weights<Quad>(Panel, group);
      });
      unrolled<Rows * Panels>([&]<int I>(Count<I>) {
        I32& sums = tile[I / Panels][I % Panels];
        const int8_t* codes = job.codes + (I / Panels * job.row_groups + group) * kInt4Group;
        sums = add_nibble_products(Quad == 0 ? splat(0) : sums, codes + Quad * kQuad,
                                   weights[I % Panels]);
      });
    });
    unrolled<Rows * Panels>([&]<int I>(Count<I>) {
      const GroupParameters row = job.parameters[I / Panels * job.row_groups + group];
      const F32 exact = fma(source.zero_points(I % Panels, group), splat(row.negated_sum),
                            to_float(nibble_sums(tile[I / Panels][I % Panels])));
      const F32 scale = splat(row.scale) * source.scales(I % Panels, group);
      if constexpr (kHoldsSums) {
        held[I] = fma(exact, scale, held[I]);
      } else {
        store(sums_at(I), fma(exact, scale, load(sums_at(I))));
      }
    });
  }
  unrolled<kHoldsSums ? Rows * Panels : 0>([&]<int I>(Count<I>) { store(sums_at(I), held[I]); });
}

template <int MostRows, typename Groups>
void multiply_groups(const Int4Product& product, int64_t first, int64_t groups, int64_t panels,
                     const Groups& source, float* sums) {
  for (int64_t row = 0; row < product.rows; row += MostRows) {
    const int64_t start = row * product.groups + first;
    const Int4Tile job{product.codes + start * kInt4Group, product.parameters + start,
                       product.groups, groups, sums + row * kInt8TileWidth};
    with_count<kInt8TilePanels>(panels, [&](auto width) {
      with_count<MostRows>(product.rows - row, [&](auto height) {
        int4_tile<decltype(height)::value, decltype(width)::value>(job, source);
      });
    });
  }
}

inline void int4_product(const Int4Product& product) {
  alignas(64) float sums[kBlockRows * kInt8TileWidth];
  UnpackedGroups unpacked;
  for (int64_t column = 0; column < product.columns; column += kInt8TileWidth) {
    const int64_t panel = column / kPanelColumns;
    const int64_t panels = vectors_for(smaller(kInt8TileWidth, product.columns - column));
    for (int64_t at = 0; at < product.rows * kInt8TileWidth; at += kLanes) {
      store(sums + at, splat(-0.0F));
    }

    if (product.rows <= kRowsInPlace) {
      multiply_groups<kRowsInPlace>(product, 0, product.groups, panels,
                                    StoredGroups{product, panel, 0}, sums);
    }
    for (int64_t first = 0; product.rows > kRowsInPlace && first < product.groups;
         first += kUnpackedGroups) {
      const int64_t groups = smaller(kUnpackedGroups, product.groups - first);
      unpack_groups({product, panel, first}, panels, groups, unpacked);
      multiply_groups<kInt4TileRows>(product, first, groups, panels, unpacked, sums);
    }
    finish_floats(product.epilogue, product.rows, column, product.columns, sums);
  }
}

}  // namespace samebits::SAMEBITS_ISA
