// The int8 matrix product on x86 without VNNI, on the codes that chain_codes.h lays out. The
// weights are the instruction's unsigned operand, so they are stored with kCodeOffset added.
#pragma once
#include "samebits/kernels/matmul/chain_codes.h"
#include "samebits/kernels/matmul/int8_finish.h"

namespace samebits::SAMEBITS_ISA {

// A tile's view of its group: slot s of its row r is at [s * kGroupRows + r].
inline I32 splat_slot(const int32_t* slots, int64_t slot, int row) {
  return splat(load_32(slots + slot * kGroupRows + row));
}

inline I32 load_bytes(const int8_t* from) { return load(reinterpret_cast<const int32_t*>(from)); }

inline void add_widened(int32_t* sums, I32 words) { store(sums, narrow_sums(words) + load(sums)); }

// One chunk of some neighbouring panels.
template <int Panels>
struct ChunkWeights {
  I32 quad(int64_t panel, int64_t byte) const { return load_bytes(first + panel * stride + byte); }

  const int8_t* first;
  int64_t stride;
};

// Vector i of a tile's sums.
template <int Panels>
int32_t* sums_of_tile(int32_t* sums, int i) {
  return sums + i / Panels * kInt8TileWidth + i % Panels * kPanelColumns;
}

template <int Rows, int64_t Chain, int Quads, int Panels>
void chain_tile(const int32_t* slots, ChunkWeights<Panels> weights, int32_t* sums) {
  I32 chains[Rows * Panels];
  unrolled<Quads>([&]<int Quad>(Count<Quad>) {
    I32 columns[Panels];
    unrolled<Panels>([&]<int Panel>(Count<Panel>) {
      columns[Panel] = weights.quad(Panel, (Chain * Quads + Quad) * kQuadBytes);
    });
    unrolled<Rows * Panels>([&]<int I>(Count<I>) {
      const I32 products = byte_pair_products(columns[I % Panels],
                                              splat_slot(slots, Chain * Quads + Quad, I / Panels));
      if constexpr (Quad == 0) {
        chains[I] = products;
        add_words(chains[I], splat_slot(slots, kChunkQuads + Chain, I / Panels));
      } else {
        add_words(chains[I], products);
      }
    });
  });
  unrolled<Rows * Panels>(
      [&]<int I>(Count<I>) { add_widened(sums_of_tile<Panels>(sums, I), chains[I]); });
  // Or g++ would carry sums and weights over to the next tile, and run out of registers.
  asm volatile("" : : : "memory");
}

template <int Rows, int Panels>
void word_tile(const int32_t* slots, ChunkWeights<Panels> weights, int64_t quads, int32_t* sums) {
  I32 tile[Rows * Panels];
  unrolled<Rows * Panels>([&]<int I>(Count<I>) { tile[I] = load(sums_of_tile<Panels>(sums, I)); });
  for (int64_t quad = 0; quad < quads; ++quad) {
    unrolled<2>([&]<int IsOdd>(Count<IsOdd>) {
      I32 columns[Panels];
      unrolled<Panels>([&]<int Panel>(Count<Panel>) {
        const I32 bytes = weights.quad(Panel, quad * kQuadBytes);
        columns[Panel] = IsOdd != 0 ? high_bytes(bytes) : bytes & splat(0x00FF00FF);
      });
      unrolled<Rows * Panels>([&]<int I>(Count<I>) {
        add_doubles(tile[I], word_pair_products(columns[I % Panels],
                                                splat_slot(slots, 2 * quad + IsOdd, I / Panels)));
      });
    });
  }
  unrolled<Rows * Panels>([&]<int I>(Count<I>) { store(sums_of_tile<Panels>(sums, I), tile[I]); });
}

// Calls body(Count<rows>, its slots, its sums) for each tile of one chunk. Returns the next chunk.
template <int64_t Slots, typename Body>
const int32_t* for_each_tile(const int32_t* slots, int64_t rows, int32_t* sums, Body body) {
  static_assert(kGroupRows == int64_t{2} * kInt8TileRows);
  constexpr int64_t kGroupSize = Slots * kGroupRows;
  const int32_t* next = slots + (rows + kGroupRows - 1) / kGroupRows * kGroupSize;
  for (int64_t step = kInt8TileRows; rows >= kInt8TileRows; rows -= kInt8TileRows) {
    body(Count<kInt8TileRows>{}, slots, sums);
    slots += step;
    step = kGroupSize - step;
    sums += kInt8TileRows * kInt8TileWidth;
  }
  if (rows > 0) {
    with_count<kInt8TileRows - 1>(rows, [&](auto height) { body(height, slots, sums); });
  }
  return next;
}

template <int Panels>
void add_remainders(const Remainder* remainder, const Remainder* end, ChunkWeights<Panels> weights,
                    int32_t* sums) {
  for (; remainder < end; ++remainder) {
    const auto [codes, first_weight, first_sum] = *remainder;
    const ChunkWeights<Panels> own{weights.first + first_weight, weights.stride};
    unrolled<Panels>([&, to = sums + first_sum, quad = splat(codes)]<int Panel>(Count<Panel>) {
      add_widened(to + Panel * kPanelColumns, byte_pair_products(own.quad(Panel, 0), quad));
    });
  }
}

// sums[rows][kInt8TileWidth] = the centred codes times some neighbouring panels
template <int Panels>
[[gnu::noinline, gnu::flatten]] void multiply_panels(const CodeLayout& layout, int64_t rows,
                                                     const int8_t* panels, int64_t quads,
                                                     int32_t* sums) {
  const int64_t stride = quads * kQuadBytes;
  // One panel is a single stream. Several fetch the next ones, to the second-level cache.
  const int64_t ahead = Panels == 1 ? 2048 : Panels * stride;
  for (int64_t row = 0; row < rows; ++row) {
    unrolled<Panels>([&, first = splat(layout.first_sums[row])]<int Panel>(Count<Panel>) {
      store(sums + row * kInt8TileWidth + Panel * kPanelColumns, first);
    });
  }
  const auto* slots = reinterpret_cast<const int32_t*>(layout.slots);
  const Remainder* remainder = layout.remainders;
  for (int64_t quad = 0; quad < quads; quad += kChunkQuads) {
    const ChunkWeights<Panels> weights{panels + quad * kQuadBytes, stride};
    const int64_t present = smaller(kChunkQuads, quads - quad);
#pragma GCC unroll 32
    for (int64_t i = 0; i < int64_t{Panels} * kChunkQuads; ++i) {
      __builtin_prefetch(
          weights.first + ahead + i / kChunkQuads * stride + i % kChunkQuads * kQuadBytes, 0,
          Panels == 1 ? 3 : 2);
    }
    const Chunk chunk = layout.chunks[quad / kChunkQuads];
    add_remainders(remainder, remainder + chunk.remainders, weights, sums);
    remainder += chunk.remainders;
    switch (chunk.form) {
      case ChunkForm::kOneChain:
        slots = for_each_tile<kChainSlots>(
            slots, rows, sums, [=]<int Rows>(Count<Rows>, const int32_t* from, int32_t* to) {
              chain_tile<Rows, 0, kChunkQuads>(from, weights, to);
            });
        break;
      case ChunkForm::kTwoChains:
        slots = for_each_tile<kChainSlots>(
            slots, rows, sums, [=]<int Rows>(Count<Rows>, const int32_t* from, int32_t* to) {
              chain_tile<Rows, 0, kQuadsPerStep>(from, weights, to);
              if (present > kQuadsPerStep) {
                chain_tile<Rows, 1, kQuadsPerStep>(from, weights, to);
              }
            });
        break;
      case ChunkForm::kWords:
        slots = for_each_tile<kWordSlots>(
            slots, rows, sums, [=]<int Rows>(Count<Rows>, const int32_t* from, int32_t* to) {
              word_tile<Rows>(from, weights, present, to);
            });
        break;
    }
  }
}

// The notes that follow a matrix's panels: a ChainLimits for each chunk, and then the norms of each
// panel's chunks, from which finish_packing computes those limits.
struct ChunkNorms {
  uint16_t chunk;
  uint16_t steps[2];
};
inline ChainLimits* limits_of(const PackedMatrix& matrix) {
  return panel_of<ChainLimits>(matrix, vectors_for(matrix.columns));
}
inline ChunkNorms* norms_of(const PackedMatrix& matrix, int64_t panel) {
  return reinterpret_cast<ChunkNorms*>(limits_of(matrix) + (1 + panel) * chunks_of(matrix));
}

inline void int8_product(const Int8Product& job) {
  const PanelProduct product(job);
  const CodeLayout layout(product, limits_of(product.weights));

  alignas(64) int32_t sums[kBlockRows * kInt8TileWidth];
  for (int64_t column = 0; column < product.columns; column += kInt8TileWidth) {
    const int64_t end = smaller(column + kInt8TileWidth, product.columns);
    with_count<kInt8TilePanels>(vectors_for(end - column), [&]<int Panels>(Count<Panels>) {
      multiply_panels<Panels>(layout, product.rows, product.panels + column * product.quads * kQuad,
                              product.quads, sums);
    });
    for_each_bundle(column, end, [&](auto at) {
      finish_int8(product, product.rows, sums + at.at - column, at, centre_of);
    });
  }
}

// The fastest form, on zeros that stay in the first-level cache.
inline int64_t int8_peak(int64_t rounds) {
  constexpr int64_t kRows = 32;
  constexpr int64_t kDepth = 384 / kInt8TilePanels;
  alignas(64) const uint8_t codes[kDepth] = {};
  alignas(64) const int8_t panels[kDepth * kInt8TileWidth] = {};
  alignas(64) int32_t sums[kRows * kInt8TileWidth];
  constexpr int64_t kChunks = kDepth / kQuad / kChunkQuads;
  alignas(64) char scratch[layout_bytes(kChunks, kRows)];
  const RowQuantization parameters[kRows] = {};
  ChainLimits limits[kChunks];
  for (ChainLimits& limit : limits) {
    limit = {INT16_MAX, {INT16_MAX, INT16_MAX}};
  }
  Int8Product product{};
  product.codes = codes;
  product.row_parameters = parameters;
  product.rows = kRows;
  product.weights.depth = kDepth;
  product.scratch = scratch;
  const CodeLayout layout(product, limits);
  for (int64_t round = 0; round < rounds; ++round) {
    multiply_panels<kInt8TilePanels>(layout, kRows, panels, kDepth / kQuad, sums);
    asm volatile("" : : "r"(sums), "r"(panels) : "memory");
  }
  return rounds * 2 * kRows * kInt8TileWidth * kDepth;
}

// The rest is for packing.h.
inline constexpr uint8_t kStoredFlip = kCodeOffset;
inline constexpr int64_t kStoredDepth = kQuad;

inline int64_t int8_notes_bytes(const PackedMatrix& matrix) {
  return (1 + vectors_for(matrix.columns)) * chunks_of(matrix) * int64_t{sizeof(ChunkNorms)};
}

inline int64_t int8_scratch_bytes(const PackedMatrix& matrix, int64_t rows) {
  return layout_bytes(chunks_of(matrix), rows);
}

inline uint16_t largest_word(__m256i a, __m256i b) {
  const __m256i both = _mm256_max_epu16(a, b);
  const __m128i eight =
      _mm_max_epu16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
  return static_cast<uint16_t>(
      ~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(eight, _mm_set1_epi8(-1)))));
}

// Flips the panel's weights to unsigned, and notes the largest of its chains' halved norms.
[[gnu::flatten]] inline void note_int8_panel(const PackedMatrix& matrix, int64_t panel) {
  auto* quads = panel_of<int8_t>(matrix, panel);
  ChunkNorms* notes = norms_of(matrix, panel);
  __m256i before[2] = {};
  for (int64_t step = 0, steps = quads_of(matrix) / kQuadsPerStep; step < steps; ++step) {
    __m256i norms[2] = {};
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kQuadsPerStep; ++i, quads += kQuadBytes / 2) {
      const __m256i weights = load_256(quads);
      norms[i % 2] = _mm256_adds_epu16(norms[i % 2], half_squares(weights));
      store_256(quads, _mm256_xor_si256(weights, _mm256_set1_epi8(INT8_MIN)));
    }
    if (step % 2 == 0) {
      notes[step / 2] = {0, {largest_word(norms[0], norms[1]), 0}};
    } else {
      notes[step / 2].steps[1] = largest_word(norms[0], norms[1]);
      notes[step / 2].chunk = largest_word(_mm256_adds_epu16(before[0], norms[0]),
                                           _mm256_adds_epu16(before[1], norms[1]));
    }
    before[0] = norms[0];
    before[1] = norms[1];
  }
}

// By Cauchy and Schwarz, a chain fits in int16 if the product of the two norms does.
inline int16_t limit_beside(int64_t weight_norm) {
  constexpr int64_t kHalvesProduct = INT16_MAX * INT16_MAX / 4;
  // A norm that saturated stands for the largest that there is.
  const int64_t norm =
      weight_norm == UINT16_MAX ? int64_t{kChunkQuads} * kCodeOffset * kCodeOffset : weight_norm;
  return static_cast<int16_t>(smaller(INT16_MAX - 1, kHalvesProduct / larger(norm, 1)));
}

inline void finish_packing(const PackedMatrix& matrix) {
  if (matrix.kind != WeightKind::kInt8) {
    return;
  }
  const int64_t chunks = chunks_of(matrix);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    int64_t largest[3] = {};
    const ChunkNorms* norms = norms_of(matrix, 0) + chunk;
    for (int64_t panel = vectors_for(matrix.columns); panel > 0; --panel, norms += chunks) {
      largest[0] = larger(largest[0], norms->chunk);
      largest[1] = larger(largest[1], norms->steps[0]);
      largest[2] = larger(largest[2], norms->steps[1]);
    }
    limits_of(matrix)[chunk] = {limit_beside(largest[0]),
                                {limit_beside(largest[1]), limit_beside(largest[2])}};
  }
}

}  // namespace samebits::SAMEBITS_ISA
