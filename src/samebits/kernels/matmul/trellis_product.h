// The product of a trellis' levels with int8 activations. Each side has one scale for a whole row,
// so an output is one exact sum.
#pragma once
#include "samebits/kernels/matmul/group_product.h"

namespace samebits::SAMEBITS_ISA {

// Up to this many rows decode the weights in registers. More repay storing them once.
inline constexpr int kTrellisRowsInPlace = 2;
inline constexpr int64_t kTrellisBytesAhead = 8192;

// Some groups of some rows of signed codes, and their sums so far.
struct TrellisTile {
  const int8_t* codes;
  int64_t stride;
  int64_t groups;
  int32_t* sums;  // [rows][kInt8TileWidth]
};

// Adds a quad's products to int32 sums.
inline I32 add_level_products(I32 sums, const int8_t* codes, I32 levels) {
  return kNarrowSumsAre16Bits ? sums + narrow_sums(add_narrow_products(splat(0), codes, levels))
                              : add_narrow_products(sums, codes, levels);
}

// Under 4 bits, levels have at most 6, which leaves room for two quads in sums of 16 bits.
template <int Bits>
inline constexpr bool kJoinsPairs = kNarrowSumsAre16Bits&& Bits < 4;

// Meanwhile it fetches as many words from `ahead` on.
template <int Bits, int Rows>
void multiply_piece(const TrellisTile job, const TrellisDecoder<Bits> decoder,
                    const typename TrellisDecoder<Bits>::Tables& tables, const int32_t* ahead) {
  // A second sum hides the wait for a multiplication that also adds.
  constexpr int kChains = kNarrowSumsAre16Bits ? 1 : 2;
  I32 sums[Rows][kChains];
  unrolled<Rows>([&]<int Row>(Count<Row>) {
    sums[Row][kChains - 1] = splat(0);
    sums[Row][0] = load(job.sums + Row * kInt8TileWidth);
  });
  for (int64_t group = 0; group < job.groups; ++group, ahead += int64_t{Bits} * kLanes) {
#pragma GCC unroll 8
    for (int64_t line = 0; line < Bits; ++line) {
      __builtin_prefetch(ahead + line * kLanes);
    }
    unrolled<kGroupQuads / 2>([&]<int Quad>(Count<Quad>) {
      const QuadPair pair = decoder.template pair<Quad>(group, tables);
      unrolled<Rows>([&]<int Row>(Count<Row>) {
        const int8_t* low = job.codes + Row * job.stride + group * kGroupDepth + Quad * kQuad;
        const int8_t* high = low + kGroupDepth / 2;
        I32* own = sums[Row];
        if constexpr (kJoinsPairs<Bits>) {
          own[0] = own[0] + narrow_sums(add_narrow_products(
                                add_narrow_products(splat(0), low, pair.low), high, pair.high));
        } else {
          own[0] = add_level_products(own[0], low, pair.low);
          own[kChains - 1] = add_level_products(own[kChains - 1], high, pair.high);
        }
        keep_order(own[0]);
      });
    });
  }
  unrolled<Rows>([&]<int Row>(Count<Row>) {
    store(job.sums + Row * kInt8TileWidth,
          kChains == 1 ? sums[Row][0] : sums[Row][0] + sums[Row][kChains - 1]);
  });
}

// Reads `panels` panels in the order of memory. Their sums are one tile after another.
template <int Bits, int Rows>
[[gnu::noinline, gnu::flatten]] void multiply_in_place(
    const PackedMatrix weights, const TrellisTile all, int64_t first_panel, int64_t panels,
    const typename TrellisDecoder<Bits>::Tables tables) {
  constexpr int64_t kPiecesAhead = kTrellisBytesAhead / (kSliceGroups * Bits * kQuadBytes);
  for (int64_t first = 0; first < all.groups; first += kSliceGroups) {
    // After the last slice come the next panels.
    const bool is_last = first + kSliceGroups >= all.groups;
    for (int64_t i = 0; i < panels; ++i) {
      const TrellisPiece piece(weights, first_panel + i, first);
      const int64_t later = first_panel + i + kPiecesAhead;
      const bool wraps = i + kPiecesAhead >= panels;
      const TrellisPiece ahead(weights, wraps && !is_last ? later - panels : later,
                               !wraps    ? first
                               : is_last ? 0
                                         : first + kSliceGroups);
      int32_t* sums =
          all.sums + (i / kInt8TilePanels * kInt8TilePanels * Rows + i % kInt8TilePanels) * kLanes;
      multiply_piece<Bits, Rows>({all.codes + first * kGroupDepth, all.stride, piece.groups, sums},
                                 TrellisDecoder<Bits>(piece), tables, ahead.words);
    }
  }
}

struct alignas(64) DecodedLevels {
  int32_t quads[kSliceGroups * kGroupQuads][kInt8TilePanels][kLanes];
};

template <int Bits>
[[gnu::flatten]] void decode_piece(const TrellisPiece piece,
                                   const typename TrellisDecoder<Bits>::Tables tables,
                                   int64_t place, DecodedLevels& to) {
  const TrellisDecoder<Bits> decoder(piece);
  for (int64_t group = 0; group < piece.groups; ++group) {
    unrolled<kGroupQuads / 2>([&]<int Quad>(Count<Quad>) {
      const QuadPair pair = decoder.template pair<Quad>(group, tables);
      store(to.quads[group * kGroupQuads + Quad][place], pair.low);
      store(to.quads[group * kGroupQuads + Quad + kGroupQuads / 2][place], pair.high);
    });
  }
}

// Meanwhile it fetches a line from `ahead` on for each two quads.
template <int Rows, int Panels, bool JoinsPairs>
[[gnu::noinline, gnu::flatten]] void multiply_decoded(const TrellisTile job,
                                                      const DecodedLevels& levels,
                                                      const int32_t* ahead) {
  const auto sums_at = [=](int i) {
    return job.sums + i / Panels * kInt8TileWidth + i % Panels * kPanelColumns;
  };
  I32 sums[Rows * Panels];
  unrolled<Rows * Panels>([&]<int I>(Count<I>) { sums[I] = load(sums_at(I)); });
  for (int64_t quad = 0; quad < job.groups * kGroupQuads; quad += 2, ahead += kLanes) {
    __builtin_prefetch(ahead, 0, 2);
    unrolled<JoinsPairs ? 1 : 2>([&]<int Turn>(Count<Turn>) {
      I32 own[Panels];
      unrolled<Panels>([&]<int I>(Count<I>) { own[I] = load(levels.quads[quad + Turn][I]); });
      unrolled<Rows * Panels>([&]<int I>(Count<I>) {
        const int8_t* codes = job.codes + I / Panels * job.stride + (quad + Turn) * kQuad;
        if constexpr (JoinsPairs) {
          const I32 first = add_narrow_products(splat(0), codes, own[I % Panels]);
          const I32 next = load(levels.quads[quad + 1][I % Panels]);
          sums[I] = sums[I] + narrow_sums(add_narrow_products(first, codes + kQuad, next));
        } else {
          sums[I] = add_level_products(sums[I], codes, own[I % Panels]);
        }
        keep_order(sums[I]);
      });
    });
  }
  unrolled<Rows * Panels>([&]<int I>(Count<I>) { store(sums_at(I), sums[I]); });
}

// Adds the products with one tile's panels, from `first_panel` on, to its sums.
template <int Bits>
void multiply_trellis_tile(const PackedMatrix& weights, const TrellisTile& all, int64_t rows,
                           int64_t first_panel, int64_t panels,
                           const typename TrellisDecoder<Bits>::Tables& tables) {
  DecodedLevels levels;
  for (int64_t first = 0; first < all.groups; first += kSliceGroups) {
    const int64_t groups = smaller(kSliceGroups, all.groups - first);
    for (int64_t i = 0; i < panels; ++i) {
      decode_piece<Bits>({weights, first_panel + i, first}, tables, i, levels);
    }
    // The first tiles of rows share out the fetching of as much of the next panels.
    const int32_t* next = TrellisPiece(weights, first_panel + panels, first).words;
    for (int64_t row = 0; row < rows; row += kInt8TileRows) {
      const TrellisTile job{all.codes + row * all.stride + first * kGroupDepth, all.stride, groups,
                            all.sums + row * kInt8TileWidth};
      const int64_t share = smaller(row / kInt8TileRows, (panels * Bits - 1) / (kGroupQuads / 2));
      const int32_t* ahead = next + share * groups * (kGroupQuads / 2) * kLanes;
      with_count<kInt8TilePanels>(panels, [&]<int Panels>(Count<Panels>) {
        with_count<kInt8TileRows>(rows - row, [&]<int Rows>(Count<Rows>) {
          multiply_decoded<Rows, Panels, kJoinsPairs<Bits>>(job, levels, ahead);
        });
      });
    }
  }
}

// Copies a row of codes as signed ones, followed by zeros, and returns their sum.
inline int32_t copy_signed(const uint8_t* from, int64_t count, int64_t padded, int8_t* to) {
  __builtin_memcpy(to, from, count);
  __builtin_memset(to + count, kCodeOffset, padded - count);
  const I32 even_bytes = splat(0x00FF00FF);
  I32 sums = splat(0);
  for (int64_t at = 0; at < padded; at += kQuadBytes) {
    auto* words = reinterpret_cast<int32_t*>(to + at);
    const I32 codes = load(words);
    const I32 halves = (codes & even_bytes) + (shift_right(codes, splat(8)) & even_bytes);
    sums = sums + (halves & splat(0xFFFF)) + shift_right(halves, splat(16));
    store(words, codes ^ splat_byte(kCodeOffset));
  }
  int32_t lanes[kLanes];
  store(lanes, sums);
  auto total = static_cast<int32_t>(-kCodeOffset * padded);
  for (const int32_t lane : lanes) {
    total += lane;
  }
  return total;
}

// Scales the sums of the tile at `column`, each with its row's correction added.
inline void finish_trellis_tile(const Int8Product& product, int64_t column, const int32_t* sums,
                                const int32_t* corrections) {
  const int64_t last_panel = vectors_for(smaller(kInt8TileWidth, product.columns - column)) - 1;
  alignas(64) float scaled[kBlockRows * kInt8TileWidth];
  for (int64_t at = 0; at < product.rows * kInt8TileWidth; at += kLanes) {
    const int64_t row = at / kInt8TileWidth;
    const int64_t own = column + smaller(at / kLanes % kInt8TilePanels, last_panel) * kPanelColumns;
    const F32 scales = splat(product.row_parameters[row].scale) *
                       load_scales(product.weights, product.column + own);
    store(scaled + at, to_float(load(sums + at) + splat(corrections[row])) * scales);
  }
  finish_floats(product.finish.epilogue, product.rows, column, product.columns, scaled);
}

inline void trellis_product(const Int8Product& product) {
  const PackedMatrix& weights = product.weights;
  const int64_t padded = (weights.depth + kQuadBytes - 1) / kQuadBytes * kQuadBytes;
  // An odd number of cache lines keeps the rows out of each other's cache sets.
  const int64_t stride = padded | kQuadBytes;
  auto* codes = static_cast<int8_t*>(product.scratch);
  // What the levels' offset adds to each row's sums, negated.
  int32_t corrections[kBlockRows];
  for (int64_t row = 0; row < product.rows; ++row) {
    corrections[row] = copy_signed(product.codes + row * product.code_stride, weights.depth, padded,
                                   codes + row * stride) *
                       -(1 << (weights.levels->bits - 1));
  }
  const bool is_in_place = product.rows <= kTrellisRowsInPlace;
  const int64_t width = is_in_place ? kTrellisOutputs : kInt8TileWidth;
  alignas(64) int32_t sums[kBlockRows * kInt8TileWidth + kTrellisRowsInPlace * kTrellisOutputs];
  with_trellis_bits(weights, [&]<int Bits>(Count<Bits>) {
    const typename TrellisDecoder<Bits>::Tables tables(*weights.levels);
    const TrellisTile all{codes, stride, groups_of(weights), sums};
    for (int64_t column = 0; column < product.columns; column += width) {
      const int64_t panel = (product.column + column) / kPanelColumns;
      const int64_t panels = vectors_for(smaller(width, product.columns - column));
      for (int64_t at = 0; at < product.rows * width; at += kLanes) {
        store(sums + at, splat(0));
      }
      if (is_in_place) {
        with_count<kTrellisRowsInPlace>(product.rows, [&]<int Rows>(Count<Rows>) {
          multiply_in_place<Bits, Rows>(weights, all, panel, panels, tables);
        });
      } else {
        multiply_trellis_tile<Bits>(weights, all, product.rows, panel, panels, tables);
      }
      for (int64_t done = 0; done < panels * kPanelColumns; done += kInt8TileWidth) {
        finish_trellis_tile(product, column + done, sums + done * product.rows, corrections);
      }
    }
  });
}

}  // namespace samebits::SAMEBITS_ISA
