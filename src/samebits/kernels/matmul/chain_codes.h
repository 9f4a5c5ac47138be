// Lays a block of codes out for the product without VNNI, so that sums of 16 bits are exact.
//
// vpmaddubsw gives the sum of two products in 16 bits, and widening that costs as much again. So
// eight such sums are added first, which is safe where the codes' norm times the weights' norm fits
// in int16. Real activations are mostly small and nearly always pass. The few codes that do not are
// moved to a list of remainders, and a chunk that would need many is widened to 16 bits instead.
#pragma once
#include "samebits/kernels/matmul/int8_finish.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kChunkQuads = 2 * kQuadsPerStep;
// This many rows lie side by side, and a slot holds four bytes of each.
inline constexpr int64_t kGroupRows = 8;

// A chain's group of rows has a slot for each quad, and then the sums that its chains start from.
// In words, a quad has a slot for its even codes and one for its odd ones.
enum class ChunkForm : uint8_t { kOneChain, kTwoChains, kWords };
inline constexpr int64_t kChainSlots = kChunkQuads + 2;
inline constexpr int64_t kWordSlots = int64_t{2} * kChunkQuads;

// Codes that were taken out of a quad. Neither of its pairs can saturate.
struct Remainder {
  int32_t codes;
  uint16_t first_weight;  // in the chunk of a panel
  uint16_t first_sum;
};

struct Chunk {
  ChunkForm form;
  uint16_t remainders;
};

// The most that half the sum of squares of the codes in one 16-bit sum may be, for a chain over a
// whole chunk and for one over each of its two steps. They follow from the weights' norms.
struct ChainLimits {
  int16_t chunk;
  int16_t steps[2];
};
// A chunk with more remainders than this for each row is widened to words instead.
inline constexpr int64_t kRemaindersPerRow = 4;

inline int64_t chunks_of(const PackedMatrix& matrix) {
  return (quads_of(matrix) + kChunkQuads - 1) / kChunkQuads;
}

// The room that CodeLayout needs. One group of rows can add 40 remainders for each of its rows
// before the chunk is given up.
constexpr int64_t layout_bytes(int64_t chunks, int64_t rows) {
  const int64_t padded_rows = (rows + kGroupRows - 1) / kGroupRows * kGroupRows;
  const int64_t remainders = chunks * padded_rows * kRemaindersPerRow + 40 * kGroupRows;
  return chunks * padded_rows * kWordSlots * kQuad + remainders * int64_t{sizeof(Remainder)};
}

// What a chunk's row and a remainder cost for each panel, in vector instructions on Zen 3.
inline constexpr int64_t kOneChainCost = 51;
inline constexpr int64_t kTwoChainsCost = 58;
inline constexpr int64_t kWordsCost = 92;
inline constexpr int64_t kRemainderCost = 20;
// Finding a remainder, which is done once for all panels.
inline constexpr int64_t kTakingCost = 200;

// Codes are taken relative to this. At 0, a code could exceed int8 by more than int8 holds.
inline int32_t centre_of(int32_t zero_point) {
  return static_cast<int32_t>(smaller(larger(zero_point, 1), UINT8_MAX));
}

inline __m256i pair_sums(__m256i bytes) { return _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes); }

// At least half the sum of each pair's squares.
inline __m256i half_squares(__m256i bytes) {
  const __m256i sizes = _mm256_abs_epi8(bytes);
  return _mm256_maddubs_epi16(sizes, _mm256_avg_epu8(sizes, _mm256_setzero_si256()));
}

// Stored weights reach 255, and 255 x 128 is the last such product that fits in int16.
inline __m256i saturating_pairs(__m256i bytes) {
  return _mm256_cmpgt_epi16(_mm256_abs_epi16(pair_sums(bytes)), _mm256_set1_epi16(kCodeOffset));
}

inline __m256i widened_pair_sums(__m256i words) {
  return _mm256_madd_epi16(words, _mm256_set1_epi16(1));
}

inline int64_t sum_of_words(__m256i words) {
  return static_cast<int64_t>(reduce_add_8(_mm256_cvtepi32_ps(widened_pair_sums(words))));
}

inline bool is_zero(__m256i x) { return _mm256_testz_si256(x, x) != 0; }

class CodeLayout {
 public:
  [[gnu::flatten]] CodeLayout(const Int8Product& product, const ChainLimits* limits)
      : product_(product),
        limits_(limits),
        quads_(quads_of(product.weights)),
        remainder_cost_(kRemainderCost + kTakingCost / larger(vectors_for(product.columns), 1)),
        groups_((product.rows + kGroupRows - 1) / kGroupRows) {
    const int64_t count = chunks_of(product.weights);
    slots = static_cast<__m256i*>(product.scratch);
    remainders = reinterpret_cast<Remainder*>(slots + count * groups_ * kWordSlots);
    remainders_end = remainders;
    for (int64_t index = 0; index < groups_; ++index) {
      start_group(index);
    }
    __m256i* to = slots;
    for (int64_t chunk = 0; chunk < count; ++chunk) {
      const Remainder* first = remainders_end;
      const ChunkForm form = lay_out(chunk, to);
      chunks[chunk] = {form, static_cast<uint16_t>(remainders_end - first)};
      to += groups_ * (form == ChunkForm::kWords ? kWordSlots : kChainSlots);
    }
    for (int64_t group = 0; group < groups_; ++group) {
      store_256(first_sums + group * kGroupRows,
                _mm256_mullo_epi32(group_[group].outside_chains, _mm256_set1_epi32(-kCodeOffset)));
    }
  }

  __m256i* slots;  // [chunk][group][slot]
  Remainder* remainders;
  Remainder* remainders_end;
  // Each row's sums start here, which cancels the weights' offset in words and in remainders.
  int32_t first_sums[kBlockRows];
  Chunk chunks[kMaxInt8Depth / kQuad / kChunkQuads];

 private:
  struct Group {
    __m256i codes[kChunkQuads];    // as they came
    __m256i centred[kChunkQuads];  // and clamped to int8
    __m256i norms[2];              // of each step, as half_squares gives them
    __m256i misfits;               // counts the pairs that were clamped or could saturate
    __m256i outside_chains;        // each row's sum of the codes in words and remainders
    __m256i centres;               // in each byte
    __m256i present;               // all ones for the rows that there are
  };

  // The rows after the last get a centre of 0 and codes of 0, so they add no remainders.
  void start_group(int64_t index) {
    Group& group = group_[index];
    const int64_t first = index * kGroupRows;
    const auto centre = [&](int64_t row) {
      return centre_of(product_.row_parameters[smaller(first + row, product_.rows - 1)].zero_point);
    };
    const __m256i centres = product_.one_zero_point
                                ? _mm256_set1_epi32(centre(0))
                                : _mm256_setr_epi32(centre(0), centre(1), centre(2), centre(3),
                                                    centre(4), centre(5), centre(6), centre(7));
    group.present = _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(product_.rows - first)),
                                       _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    group.centres =
        _mm256_and_si256(_mm256_mullo_epi32(centres, _mm256_set1_epi8(1)), group.present);
    group.outside_chains = _mm256_setzero_si256();
  }

  ChunkForm lay_out(int64_t chunk, __m256i* to) {
    const ChainLimits limits = limits_[chunk];
    __m256i misfits = _mm256_setzero_si256();
    __m256i over_one = misfits;
    __m256i over_two = misfits;
    for (int64_t index = 0; index < groups_; ++index) {
      Group& group = group_[index];
      read(chunk, index);
      misfits = _mm256_add_epi16(misfits, group.misfits);
      over_one = _mm256_sub_epi16(
          over_one, exceeds(_mm256_adds_epi16(group.norms[0], group.norms[1]), limits.chunk));
      over_two =
          _mm256_sub_epi16(over_two, _mm256_add_epi16(exceeds(group.norms[0], limits.steps[0]),
                                                      exceeds(group.norms[1], limits.steps[1])));
    }
    const int64_t rows = product_.rows;
    const int64_t one = kOneChainCost * rows + remainder_cost_ * sum_of_words(over_one);
    const int64_t two = kTwoChainsCost * rows + remainder_cost_ * sum_of_words(over_two);
    const bool has_two_steps = (chunk + 1) * kChunkQuads <= quads_;
    const ChunkForm form =
        has_two_steps && one <= two ? ChunkForm::kOneChain : ChunkForm::kTwoChains;
    if (smaller(one, two) + remainder_cost_ * sum_of_words(misfits) < kWordsCost * rows &&
        write_chains(chunk, form, to)) {
      return form;
    }
    write_words(to);
    return ChunkForm::kWords;
  }

  static __m256i exceeds(__m256i norms, int16_t limit) {
    return _mm256_cmpgt_epi16(norms, _mm256_set1_epi16(limit));
  }

  void read(int64_t chunk, int64_t index) {
    Group& group = group_[index];
    const __m256i centres = group.centres;
    const __m256i lowest = _mm256_subs_epu8(centres, _mm256_set1_epi8(INT8_MIN));
    const __m256i highest = _mm256_adds_epu8(centres, _mm256_set1_epi8(INT8_MAX));
    __m256i misfits = _mm256_setzero_si256();
    unrolled<2>([&]<int Step>(Count<Step>) {
      const int64_t quad = chunk * kChunkQuads + int64_t{Step} * kQuadsPerStep;
      __m256i codes[kQuadsPerStep] = {centres, centres, centres, centres};
      if (Step == 0 || quad < quads_) {
        read_step(index * kGroupRows, quad, codes);
      }
      __m256i norms = _mm256_setzero_si256();
      unrolled<kQuadsPerStep>([&]<int Quad>(Count<Quad>) {
        const __m256i given = _mm256_and_si256(codes[Quad], group.present);
        const __m256i clamped = _mm256_min_epu8(_mm256_max_epu8(given, lowest), highest);
        const __m256i centred = _mm256_sub_epi8(clamped, centres);
        group.codes[Step * kQuadsPerStep + Quad] = given;
        group.centred[Step * kQuadsPerStep + Quad] = centred;
        norms = _mm256_adds_epi16(norms, half_squares(centred));
        // The two masks are -1 where a pair was not clamped, and where it could saturate.
        misfits = _mm256_add_epi16(misfits, _mm256_sub_epi16(_mm256_cmpeq_epi16(given, clamped),
                                                             saturating_pairs(centred)));
      });
      group.norms[Step] = norms;
    });
    group.misfits = _mm256_add_epi16(misfits, _mm256_set1_epi16(kChunkQuads));
  }

  void read_step(int64_t first_row, int64_t quad, __m256i (&codes)[kQuadsPerStep]) const {
    const int64_t stride = product_.code_stride;
    const uint8_t* first = product_.codes + first_row * stride + quad * kQuad;
    const auto read_rows = [&](auto row_of) {
      unrolled<4>([&]<int Row>(Count<Row>) {
        codes[Row] =
            _mm256_inserti128_si256(_mm256_castsi128_si256(load_128(first + row_of(Row) * stride)),
                                    load_128(first + row_of(Row + 4) * stride), 1);
      });
    };
    if (const int64_t last = product_.rows - 1 - first_row; last >= kGroupRows - 1) {
      read_rows([](int64_t row) { return row; });
    } else {
      read_rows([=](int64_t row) { return smaller(row, last); });
    }
    transpose_halves(codes);
  }

  // Returns false, and keeps none of the remainders, if there are too many of them.
  bool write_chains(int64_t chunk, ChunkForm form, __m256i* to) {
    const ChainLimits limits = limits_[chunk];
    Remainder* const first = remainders_end;
    __m256i moved[kBlockRows / kGroupRows];
    for (int64_t index = 0; index < groups_; ++index, to += kChainSlots) {
      Group& group = group_[index];
      Taker taker{remainders_end, index * kGroupRows, _mm256_setzero_si256()};
      if (!is_zero(group.misfits)) {
        take_misfits(group, taker);
      }
      if (form == ChunkForm::kOneChain) {
        write_chain<0, kChunkQuads>(group, _mm256_adds_epi16(group.norms[0], group.norms[1]),
                                    limits.chunk, taker, to);
      } else {
        write_chain<0, kQuadsPerStep>(group, group.norms[0], limits.steps[0], taker, to);
        write_chain<1, kQuadsPerStep>(group, group.norms[1], limits.steps[1], taker, to);
      }
      moved[index] = taker.sums;
      remainders_end = taker.end;
      if (remainders_end - first > kRemaindersPerRow * product_.rows) {
        remainders_end = first;
        return false;
      }
    }
    for (int64_t index = 0; index < groups_; ++index) {
      group_[index].outside_chains =
          _mm256_add_epi32(group_[index].outside_chains, widened_pair_sums(moved[index]));
    }
    return true;
  }

  // Lists what is taken out of one group's chunk.
  struct Taker {
    // No pair of `codes` may saturate. One loop serves them all, since its end is hard to predict.
    template <int Quads>
    void take(int64_t first_quad, const __m256i (&codes)[Quads]) {
      uint64_t found = 0;
      unrolled<Quads>([&]<int Quad>(Count<Quad>) {
        const __m256i is_empty = _mm256_cmpeq_epi32(codes[Quad], _mm256_setzero_si256());
        found |= uint64_t{_mm256_movemask_ps(_mm256_castsi256_ps(is_empty)) ^ 0xFFU}
                 << Quad * kGroupRows;
        sums = _mm256_add_epi16(sums, pair_sums(codes[Quad]));
      });
      for (; found != 0; found &= found - 1) {
        const uint64_t at = __builtin_ctzll(found);
        *end++ = {load_32(reinterpret_cast<const int32_t*>(codes) + at),
                  static_cast<uint16_t>((first_quad + at / kGroupRows) * kQuad * kPanelColumns),
                  static_cast<uint16_t>((first_row + at % kGroupRows) * kInt8TileWidth)};
      }
    }

    Remainder* end;
    int64_t first_row;
    __m256i sums;
  };

  // A pair with one code cannot saturate.
  static void take_odd_codes(__m256i (&codes)[kChunkQuads], Taker& taker) {
    __m256i taken[kChunkQuads];
    unrolled<kChunkQuads>([&]<int Quad>(Count<Quad>) {
      const __m256i apart = _mm256_slli_epi16(saturating_pairs(codes[Quad]), 8);
      taken[Quad] = _mm256_and_si256(apart, codes[Quad]);
      codes[Quad] = _mm256_andnot_si256(apart, codes[Quad]);
    });
    taker.take(0, taken);
  }

  static void take_misfits(Group& group, Taker& taker) {
    __m256i excess[kChunkQuads];
    __m256i any = _mm256_setzero_si256();
    unrolled<kChunkQuads>([&]<int Quad>(Count<Quad>) {
      excess[Quad] =
          _mm256_sub_epi8(group.codes[Quad], _mm256_add_epi8(group.centred[Quad], group.centres));
      any = _mm256_or_si256(any, excess[Quad]);
    });
    if (!is_zero(any)) {
      take_odd_codes(excess, taker);
      taker.take(0, excess);
    }
    take_odd_codes(group.centred, taker);
  }

  template <int64_t Chain, int Quads>
  static void write_chain(Group& group, __m256i norms, int16_t limit, Taker& taker, __m256i* to) {
    constexpr int64_t kFirst = Chain * Quads;
    __m256i* centred = group.centred + kFirst;
    if (!is_zero(exceeds(norms, limit))) {
      take_largest<Quads>(centred, kFirst, limit, taker);
    }
    __m256i sums = _mm256_setzero_si256();
#pragma GCC unroll 8
    for (int quad = 0; quad < Quads; ++quad) {
      to[kFirst + quad] = centred[quad];
      sums = _mm256_sub_epi16(sums, pair_sums(centred[quad]));
    }
    // This cancels the weights' offset. It may wrap, as may the chain: only the end has to fit.
    to[kChunkQuads + Chain] = _mm256_mullo_epi16(sums, _mm256_set1_epi16(kCodeOffset));
  }

  // Takes the largest pairs out of each chain until it is within the limit.
  template <int Quads>
  static void take_largest(__m256i* centred, int64_t first_quad, int16_t limit, Taker& taker) {
    for (;;) {
      __m256i squares[Quads];
      __m256i norms = _mm256_setzero_si256();
      __m256i largest = norms;
      unrolled<Quads>([&]<int Quad>(Count<Quad>) {
        squares[Quad] = half_squares(centred[Quad]);
        norms = _mm256_adds_epi16(norms, squares[Quad]);
        largest = _mm256_max_epi16(largest, squares[Quad]);
      });
      const __m256i over = exceeds(norms, limit);
      if (is_zero(over)) {
        return;
      }
      __m256i taken[Quads];
      unrolled<Quads>([&]<int Quad>(Count<Quad>) {
        taken[Quad] = _mm256_and_si256(
            _mm256_and_si256(over, _mm256_cmpeq_epi16(squares[Quad], largest)), centred[Quad]);
        centred[Quad] = _mm256_xor_si256(taken[Quad], centred[Quad]);
      });
      taker.take(first_quad, taken);
    }
  }

  void write_words(__m256i* to) {
    const __m256i low_bytes = _mm256_set1_epi16(UINT8_MAX);
    for (int64_t index = 0; index < groups_; ++index, to += kWordSlots) {
      Group& group = group_[index];
      const __m256i centres = _mm256_and_si256(group.centres, low_bytes);
      __m256i sums = _mm256_setzero_si256();
#pragma GCC unroll 8
      for (int64_t quad = 0; quad < kChunkQuads; ++quad) {
        const __m256i codes = group.codes[quad];
        const __m256i even = _mm256_sub_epi16(_mm256_and_si256(codes, low_bytes), centres);
        const __m256i odd = _mm256_sub_epi16(_mm256_srli_epi16(codes, 8), centres);
        to[2 * quad] = even;
        to[2 * quad + 1] = odd;
        sums = _mm256_add_epi16(sums, _mm256_add_epi16(even, odd));
      }
      group.outside_chains = _mm256_add_epi32(group.outside_chains, widened_pair_sums(sums));
    }
  }

  const Int8Product& product_;
  const ChainLimits* limits_;
  int64_t quads_;
  int64_t remainder_cost_;
  int64_t groups_;
  Group group_[kBlockRows / kGroupRows];
};

}  // namespace samebits::SAMEBITS_ISA
