// The product of weights of 2 to 8 bits with int8 activations that have a scale for each group of
// 32. A group's sum is exact, and the groups meet in one ascending chain of fused multiply-adds.
#pragma once
#include "samebits/kernels/matmul/int8_finish.h"
#include "samebits/kernels/matmul/levels.h"
#include "samebits/kernels/quantize.h"

namespace samebits::SAMEBITS_ISA {

// A backend with bundles has registers enough for the float sums too, beside half as many rows.
inline constexpr bool kHoldsSums = kBundleVectors > 1;
inline constexpr int kGroupTileRows = kHoldsSums ? kInt8TileRows / 2 : kInt8TileRows;
// As many groups as fill 16 KiB once they are unpacked.
inline constexpr int64_t kUnpackedGroups = 32 / kInt8TilePanels;
inline constexpr int64_t kWordsAhead = 1024;
inline constexpr int64_t kScalesAhead = 256;
// What a backend with bundles fetches ahead goes to the second-level cache.
inline constexpr int kWordLocality = kBundleVectors > 1 ? 2 : 3;

[[gnu::flatten]] inline void quantize_groups(const float* input, int64_t groups, int8_t* codes,
                                             GroupParameters* parameters) {
  constexpr float kHalfRange = UINT8_MAX / 2.0F;
  const F32 zero = splat(0.0F);
  // Groups go 16 at a time, and share their reductions and divisions.
  for (int64_t done = 0; done < groups; done += kLanes) {
    const int64_t count = smaller(kLanes, groups - done);
    const auto half = [&](int64_t group, int64_t at) {
      return load(input + (done + smaller(group, count - 1)) * kGroupDepth + at);
    };
    F32 sizes[kLanes];
    F32 flaws[kLanes];
    for (int64_t group = 0; group < kLanes; ++group) {
      const F32 first = half(group, 0);
      const F32 second = half(group, kLanes);
      sizes[group] = max(abs(first), abs(second));
      flaws[group] = fma(second, zero, nan_unless_finite(first));
    }
    const F32 exact =
        reduce_each(sizes, [](F32 a, F32 b) { return max(a, b); }) / splat(kHalfRange);
    const F32 own_scales =
        select(exact < splat(kSmallestScale), splat(1.0F), exact) + add_each(flaws);
    alignas(64) float scales[kLanes];
    alignas(64) float inverses[kLanes];
    store(scales, own_scales);
    store(inverses, splat(1.0F) / own_scales);
    F32 sums[kLanes];
    F32 first_halves[kLanes];
    for (int64_t group = 0; group < kLanes; ++group) {
      const auto convert = [&](int64_t at) {
        return quantize_lanes(half(group, at), splat(inverses[group]), zero, splat(float{INT8_MIN}),
                              splat(float{INT8_MAX}));
      };
      const I32 first = convert(0);
      const I32 second = convert(kLanes);
      store_bytes(
          reinterpret_cast<uint8_t*>(codes) + (done + smaller(group, count - 1)) * kGroupDepth,
          first, second, 0);
      sums[group] = to_float(first + second);
      first_halves[group] = to_float(first);
    }
    alignas(64) float negated[2][kLanes];
    store(negated[0], zero - add_each(sums));
    store(negated[1], zero - add_each(first_halves));
    for (int64_t group = 0; group < count; ++group) {
      parameters[done + group] = {scales[group], negated[0][group], negated[1][group],
                                  static_cast<int32_t>(negated[0][group])};
    }
  }
}

// How a group's sums become floats. Beside its scales a group has one other parameter, which is
// named here.
enum class GroupSum : uint8_t {
  kCentred,       // zero points
  kAroundEight,   // none: the codes have 4 bits, and their zero point is 8
  kWithMinimums,  // minimums
  kHalves,        // the scales of its second half; the codes have 6 bits, around their middle
};

// Groups of some neighbouring panels.
struct GroupRange {
  I32 levels;
  const PackedMatrix& matrix;
  int64_t groups;
  int64_t first_panel;
  int64_t first_group;
  int64_t panels;
  // Whether reading a weight fetches a later one.
  bool fetches = true;
};

// Reads them as they are stored. Unless each group has a scale of its own, finding one takes a
// division.
template <int Bits, bool ScaleForEachGroup, bool HasLevels>
struct StoredGroups : GroupRange {
  explicit StoredGroups(const GroupRange& range) : GroupRange(range) {}

  static constexpr int64_t kGroupWords = int64_t{Bits} * kLanes;

  template <int Quad>
  I32 weights(int64_t panel, int64_t group) const {
    const auto* words = static_cast<const int32_t*>(matrix.data);
    if (Quad < Bits && fetches) {
      const int64_t next = fetched(panel, group) * kGroupWords + int64_t{Quad} * kLanes;
      __builtin_prefetch(words + next + kWordsAhead, 0, kWordLocality);
    }
    const I32 codes = load_quad<Bits, Quad>(words + index(panel, group) * kGroupWords);
    return HasLevels ? look_up_bytes(levels, codes) : codes;
  }
  F32 scales(int64_t panel, int64_t group) const {
    if (ScaleForEachGroup && matrix.half_scales != nullptr) {
      __builtin_prefetch(matrix.half_scales + fetched(panel, group) * kLanes + kScalesAhead);
    }
    const F32 own = load_scales(matrix, tile(panel, group) * kLanes);
    return HasLevels ? own * splat(matrix.levels->step) : own;
  }
  F32 others(int64_t panel, int64_t group) const {
    return load_zero_points(matrix, tile(panel, group) * kLanes,
                            HasLevels ? matrix.levels->bits : Bits);
  }
  int64_t index(int64_t panel, int64_t group) const {
    return (first_panel + panel) * groups + first_group + group;
  }
  int64_t tile(int64_t panel, int64_t group) const {
    // Older CPUs divide 32 bits several times as fast as 64.
    const uint32_t own = static_cast<uint32_t>(first_group + group) /
                         static_cast<uint32_t>((matrix.tile_size + kGroupDepth - 1) / kGroupDepth);
    return ScaleForEachGroup ? index(panel, group) : (first_panel + panel) * matrix.tiles + own;
  }
  // A tile reads its panels side by side, but fetches what follows them as one stream.
  int64_t fetched(int64_t panel, int64_t group) const {
    return (first_panel + panels - 1) * groups + (first_group + group) * panels + panel;
  }
};

// A copy of some StoredGroups, with a byte for each weight and floats for their parameters.
struct UnpackedGroups {
  template <int Quad>
  I32 weights(int64_t panel, int64_t group) const {
    return load(groups[group][panel].words[Quad]);
  }
  F32 scales(int64_t panel, int64_t group) const { return load(groups[group][panel].scales); }
  F32 others(int64_t panel, int64_t group) const { return load(groups[group][panel].others); }

  struct alignas(64) Group {
    int32_t words[kGroupQuads][kLanes];
    float scales[kLanes];
    float others[kLanes];
  };
  Group groups[kUnpackedGroups][kInt8TilePanels];
};

// Calls body(Count<quad>) for a group's quads, each beside the one whose nibbles share its bytes.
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

template <typename Stored>
[[gnu::flatten]] void unpack_groups(const Stored stored, int64_t groups, UnpackedGroups& to) {
  for (int64_t panel = 0; panel < stored.panels; ++panel) {
    for (int64_t group = 0; group < groups; ++group) {
      UnpackedGroups::Group& own = to.groups[group][panel];
      for_each_quad([&]<int Quad>(Count<Quad>) {
        store(own.words[Quad], stored.template weights<Quad>(panel, group));
      });
      store(own.scales, stored.scales(panel, group));
      store(own.others, stored.others(panel, group));
    }
  }
}

struct GroupTile {
  const int8_t* codes;
  const GroupParameters* parameters;
  int64_t row_groups;
  int64_t groups;
  float* sums;  // [rows][kInt8TileWidth]
  // A wide tile may fetch its share of the next panels, a line for each group.
  const char* next_weights = nullptr;
};

// The part of a group that one pass multiplies by.
enum class GroupPart : uint8_t { kAll, kFirstHalf, kSecondHalf, kLowNibbles, kHighNibbles };

// The number of quads whose products add_narrow_products can sum, for weights of so many bits. 0 if
// it takes them only a nibble at a time.
constexpr int quads_in_a_run(int bits) {
  if (bits == 8 && !kNarrowWeightsHave8Bits) {
    return 0;
  }
  return kNarrowSumsAre16Bits && bits > 4 ? 1 << (7 - bits) : kGroupQuads;
}

template <int Rows, int Panels, int Run, GroupPart Part, typename Groups>
void sum_group(const GroupTile& job, const Groups& source, int64_t group,
               I32 (&totals)[Rows * Panels], bool is_around_eight = false) {
  constexpr bool kIsHalf = Part == GroupPart::kFirstHalf || Part == GroupPart::kSecondHalf;
  constexpr int kQuads = kIsHalf ? kGroupQuads / 2 : kGroupQuads;
  constexpr int kRun = Run < kQuads ? Run : kQuads;
  I32 runs[Rows * Panels];
  // Taking the zero point off in integers spares the multipliers a step. Sums of 16 bits cannot
  // start with it.
  const auto offset = [&](int row) {
    return splat(is_around_eight ? 8 * job.parameters[row * job.row_groups + group].negated_codes
                                 : 0);
  };
  for_each_quad([&]<int Quad>(Count<Quad>) {
    if constexpr (!kIsHalf || (Quad < kQuads) == (Part == GroupPart::kFirstHalf)) {
      constexpr int kTurn = kIsHalf ? Quad % 4 : Quad % 4 * 2 + Quad / 4;
      I32 weights[Panels];
      unrolled<Panels>([&]<int Panel>(Count<Panel>) {
        weights[Panel] = source.template weights<Quad>(Panel, group);
        if constexpr (Part == GroupPart::kHighNibbles) {
          weights[Panel] = shift_right(weights[Panel], splat(4)) & splat_byte(0x0F);
        } else if constexpr (Part == GroupPart::kLowNibbles) {
          weights[Panel] = weights[Panel] & splat_byte(0x0F);
        }
      });
      unrolled<Rows * Panels>([&]<int I>(Count<I>) {
        const int8_t* codes = job.codes + (I / Panels * job.row_groups + group) * kGroupDepth;
        runs[I] = add_narrow_products(kTurn % kRun != 0      ? runs[I]
                                      : kNarrowSumsAre16Bits ? splat(0)
                                                             : offset(I / Panels),
                                      codes + Quad * kQuad, weights[I % Panels]);
        if constexpr (kTurn % kRun == kRun - 1) {
          totals[I] = kTurn < kRun ? narrow_sums(runs[I]) : totals[I] + narrow_sums(runs[I]);
          totals[I] =
              kNarrowSumsAre16Bits && is_around_eight ? totals[I] + offset(I / Panels) : totals[I];
        }
      });
    }
  });
}

template <int Rows, int Panels, int Run, GroupSum Sum, typename Groups>
void group_tile(const GroupTile job, const Groups& source) {
  const auto sums_at = [=](int i) {
    return job.sums + i / Panels * kInt8TileWidth + i % Panels * kPanelColumns;
  };
  F32 held[Rows * Panels];
  unrolled<kHoldsSums ? Rows * Panels : 0>([&]<int I>(Count<I>) { held[I] = load(sums_at(I)); });
  for (int64_t group = 0; group < job.groups; ++group) {
    if constexpr (Panels > 1) {
      __builtin_prefetch(job.next_weights + group * kQuadBytes, 0, 2);
    }
    I32 totals[Rows * Panels];
    // `step(sum so far, total, row's parameters, panel)` gives the new sum.
    const auto accumulate = [&](auto step) {
      unrolled<Rows * Panels>([&]<int I>(Count<I>) {
        const GroupParameters& row = job.parameters[I / Panels * job.row_groups + group];
        if constexpr (kHoldsSums) {
          held[I] = step(held[I], to_float(totals[I]), row, I % Panels);
        } else {
          store(sums_at(I), step(load(sums_at(I)), to_float(totals[I]), row, I % Panels));
        }
      });
    };
    if constexpr (Sum == GroupSum::kHalves) {
      const F32 middle = splat(32.0F);
      sum_group<Rows, Panels, Run, GroupPart::kFirstHalf>(job, source, group, totals);
      accumulate([&](F32 sum, F32 total, const GroupParameters& row, int panel) {
        return fma(fma(middle, splat(row.negated_first_half), total),
                   splat(row.scale) * source.scales(panel, group), sum);
      });
      sum_group<Rows, Panels, Run, GroupPart::kSecondHalf>(job, source, group, totals);
      accumulate([&](F32 sum, F32 total, const GroupParameters& row, int panel) {
        return fma(fma(middle, splat(row.negated_sum - row.negated_first_half), total),
                   splat(row.scale) * source.others(panel, group), sum);
      });
      continue;
    } else if constexpr (Run == 0) {
      I32 high[Rows * Panels];
      sum_group<Rows, Panels, kGroupQuads, GroupPart::kHighNibbles>(job, source, group, high);
      sum_group<Rows, Panels, kGroupQuads, GroupPart::kLowNibbles>(job, source, group, totals);
      unrolled<Rows * Panels>(
          [&]<int I>(Count<I>) { totals[I] = totals[I] + shift_left<4>(high[I]); });
    } else {
      sum_group<Rows, Panels, Run, GroupPart::kAll>(job, source, group, totals,
                                                    Sum == GroupSum::kAroundEight);
    }
    accumulate([&](F32 sum, F32 total, const GroupParameters& row, int panel) {
      const F32 scales = source.scales(panel, group);
      if constexpr (Sum == GroupSum::kAroundEight) {
        return fma(total, splat(row.scale) * scales, sum);
      }
      const F32 others = source.others(panel, group);
      return Sum == GroupSum::kWithMinimums
                 ? fma(fma(others, splat(0 - row.negated_sum), total * scales), splat(row.scale),
                       sum)
                 : fma(fma(others, splat(row.negated_sum), total), splat(row.scale) * scales, sum);
    });
  }
  unrolled<kHoldsSums ? Rows * Panels : 0>([&]<int I>(Count<I>) { store(sums_at(I), held[I]); });
}

// One panel at a time, since memory delivers one stream a quarter faster than four side by side.
template <int Rows, int Run, GroupSum Sum, typename Stored>
[[gnu::noinline, gnu::flatten]] void multiply_in_place(const GroupProduct& product,
                                                       const GroupRange range, float* sums) {
  for (int64_t panel = 0; panel < range.panels; ++panel) {
    group_tile<Rows, 1, Run, Sum>(
        {product.codes, product.parameters, range.groups, range.groups, sums + panel * kLanes},
        Stored({range.levels, range.matrix, range.groups, range.first_panel + panel, 0, 1}));
  }
}

template <int Rows, int Panels, int Run, GroupSum Sum>
[[gnu::noinline, gnu::flatten]] void unpacked_tile(const GroupProduct& product, int64_t start,
                                                   int64_t groups, float* sums,
                                                   const char* next_weights,
                                                   const UnpackedGroups& source) {
  const GroupTile job{product.codes + start * kGroupDepth,
                      product.parameters + start,
                      groups_of(product.weights),
                      groups,
                      sums,
                      next_weights};
  if constexpr (Panels > 1) {
    // Rows lie too far apart for the hardware to foresee the next tile's.
#pragma GCC unroll 16
    for (int64_t i = 0; i < Rows * kUnpackedGroups; i += 2) {
      const int64_t next = (Rows + i / kUnpackedGroups) * job.row_groups + i % kUnpackedGroups;
      __builtin_prefetch(job.codes + next * kGroupDepth);
      if (i % 4 == 0) {
        __builtin_prefetch(job.parameters + next);
      }
    }
  }
  group_tile<Rows, Panels, Run, Sum>(job, source);
}

// Whether there are enough tiles to fetch the next panels. That spreads their arrival more evenly
// than fetching them while these are unpacked.
inline bool do_tiles_fetch(const GroupProduct& product) {
  return kBundleVectors > 1 &&
         product.rows >= int64_t{kGroupTileRows} * kInt8TilePanels * product.weights.bits;
}

// `range` has the groups that were unpacked.
template <int Run, GroupSum Sum>
void multiply_unpacked(const GroupProduct& product, const GroupRange& range, int64_t groups,
                       const UnpackedGroups& source, float* sums) {
  const int64_t first_line =
      ((range.first_panel + range.panels) * range.groups + range.first_group * range.panels) *
      product.weights.bits;
  const char* share = static_cast<const char*>(product.weights.data) + first_line * kQuadBytes;
  for (int64_t row = 0, height = 0; row < product.rows;
       row += height, share += groups * kQuadBytes) {
    height = tile_height(product.rows - row, kGroupTileRows);
    with_count<kInt8TilePanels>(range.panels, [&]<int Panels>(Count<Panels>) {
      with_count<kGroupTileRows>(height, [&]<int Rows>(Count<Rows>) {
        unpacked_tile<Rows, Panels, Run, Sum>(product, row * range.groups + range.first_group,
                                              groups, sums + row * kInt8TileWidth, share, source);
      });
    });
  }
}

// Up to `RowsInPlace` rows read the bit planes in place. More repay unpacking them once.
// `Widest` is the bits of what Stored gives.
template <typename Stored, int Widest, int RowsInPlace, GroupSum Sum = GroupSum::kCentred>
void group_product_of(const GroupProduct& product) {
  constexpr int kRun = quads_in_a_run(Widest);
  const Levels* own_levels = product.weights.levels;
  const I32 levels = own_levels != nullptr ? level_table(*own_levels) : splat(0);
  const int64_t all = groups_of(product.weights);
  alignas(64) float sums[kBlockRows * kInt8TileWidth];
  UnpackedGroups unpacked;
  for (int64_t column = 0; column < product.columns; column += kInt8TileWidth) {
    const int64_t panel = (product.column + column) / kPanelColumns;
    const int64_t panels = vectors_for(smaller(kInt8TileWidth, product.columns - column));
    for (int64_t at = 0; at < product.rows * kInt8TileWidth; at += kLanes) {
      store(sums + at, splat(product.start));
    }
    if (product.rows <= RowsInPlace) {
      with_count<RowsInPlace>(product.rows, [&]<int Rows>(Count<Rows>) {
        multiply_in_place<Rows, kRun, Sum, Stored>(
            product, {levels, product.weights, all, panel, 0, panels}, sums);
      });
    }
    for (int64_t first = 0; product.rows > RowsInPlace && first < all; first += kUnpackedGroups) {
      const int64_t groups = smaller(kUnpackedGroups, all - first);
      const GroupRange range{levels, product.weights,         all, panel, first,
                             panels, !do_tiles_fetch(product)};
      unpack_groups(Stored(range), groups, unpacked);
      multiply_unpacked<kRun, Sum>(product, range, groups, unpacked, sums);
    }
    finish_floats(product.epilogue, product.rows, column, product.columns, sums);
  }
}

inline void plain_group_product(const GroupProduct& product) {
  const PackedMatrix& weights = product.weights;
  if (weights.levels != nullptr) {
    return group_product_of<StoredGroups<4, true, true>, kGroupLevelBits, 1>(product);
  }
  // The commonest formats have loops of their own.
  if (weights.bits == 4 && weights.tile_size == kGroupDepth) {
    constexpr int kRowsInPlace = kHoldsSums ? 3 : 2;
    using Stored = StoredGroups<4, true, false>;
    return weights.zero_points == nullptr
               ? group_product_of<Stored, 4, kRowsInPlace, GroupSum::kAroundEight>(product)
               : group_product_of<Stored, 4, kRowsInPlace>(product);
  }
  if (weights.bits == 5 && weights.tile_size == kGroupDepth) {
    return group_product_of<StoredGroups<5, true, false>, 5, 1>(product);
  }
  if (weights.bits == 8 && weights.tile_size == kGroupDepth) {
    return group_product_of<StoredGroups<8, true, false>, 8, 1>(product);
  }
  with_count<7>(weights.bits - 1, [&]<int N>(Count<N>) {
    group_product_of<StoredGroups<N + 1, false, false>, N + 1, 1>(product);
  });
}

}  // namespace samebits::SAMEBITS_ISA
