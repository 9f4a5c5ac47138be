// Sums rows of a packed table, with FBGEMM's arithmetic: for each row in turn,
// sum = fma(weight * scale, code, sum + weight * bias).
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/packed_codes.h"

namespace samebits::SAMEBITS_ISA {

// Rows are fetched this many indices ahead: a large table's rows all miss the cache.
inline constexpr int64_t kRowsAhead = 24;
inline constexpr int64_t kCacheLine = 64;

struct RowParameters {
  F32 scale;
  F32 bias;
};

template <int Bits>
RowParameters load_parameters(const uint8_t* row_end) {
  if constexpr (Bits == 8) {
    return {splat(load_unaligned<float>(row_end - 8)), splat(load_unaligned<float>(row_end - 4))};
  } else {
    return {splat_half(load_unaligned<uint16_t>(row_end - 4)),
            splat_half(load_unaligned<uint16_t>(row_end - 2))};
  }
}

// Inlined, or g++ takes it for a function without effect and drops the call.
template <int64_t LeastBytes>
[[gnu::always_inline]] inline void prefetch_row(const Bags& job, int64_t position) {
  const uint8_t* row = job.table + job.indices[position] * job.row_bytes;
  constexpr int64_t kKnown = (LeastBytes + kCacheLine - 1) / kCacheLine * kCacheLine;
#pragma GCC unroll 4
  for (int64_t at = 0; at < kKnown; at += kCacheLine) {
    __builtin_prefetch(row + at);
  }
  // A row of a few bytes more than its codes seldom touches a further line.
  for (int64_t at = kKnown; __builtin_expect(at < job.row_bytes - 8, 0); at += kCacheLine) {
    __builtin_prefetch(row + at);
  }
  __builtin_prefetch(row + job.row_bytes - 1);
}

// Vectors x 16 columns of one bag, held in registers over all of its rows.
template <int Bits, int Vectors, bool Weighted>
[[gnu::flatten]] void sum_bag_columns(const Bags& job, int64_t bag, int64_t column) {
  constexpr int64_t kVectorBytes = kLanes * Bits / 8;
  const int64_t width = smaller(int64_t{Vectors} * kLanes, job.columns - column);
  F32 sums[Vectors];
#pragma GCC unroll 8
  for (int64_t i = 0; i < Vectors; ++i) {
    sums[i] = splat(0.0F);
  }
  const uint8_t* last_whole = job.table + job.table_bytes - Vectors * kVectorBytes;
  const int64_t prefetch_end = column == 0 ? job.index_count - kRowsAhead : 0;
  uint8_t spare[Vectors * kVectorBytes] = {};
  for (int64_t position = job.offsets[bag], end = job.offsets[bag + 1]; position < end;
       ++position) {
    if (position < prefetch_end) {
      prefetch_row<Vectors * kVectorBytes>(job, position + kRowsAhead);
    }
    const uint8_t* row = job.table + job.indices[position] * job.row_bytes;
    const uint8_t* codes = row + column / kLanes * kVectorBytes;
    // A last, partial vector may read into the next row, but not past the table.
    if (__builtin_expect(codes > last_whole, 0)) {
#pragma GCC unroll 1
      for (int64_t i = 0; i < width * Bits / 8; ++i) {
        static_cast<volatile uint8_t*>(spare)[i] =
            codes[i];  // a call of memcpy would spill the sums
      }
      codes = spare;
    }
    RowParameters parameters = load_parameters<Bits>(row + job.row_bytes);
    if constexpr (Weighted) {
      const F32 weight = splat(job.weights[position]);
      parameters = {parameters.scale * weight, parameters.bias * weight};
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < Vectors; ++i) {
      sums[i] = fma(parameters.scale, load_codes<Bits>(codes + i * kVectorBytes),
                    sums[i] + parameters.bias);
    }
  }
  float* output = job.output + bag * job.columns + column;
#pragma GCC unroll 8
  for (int64_t i = 0; i < Vectors; ++i) {
    const F32 sum = in_stored_order<Bits>(sums[i]);
    if (i < Vectors - 1 || width == int64_t{Vectors} * kLanes) {
      store(output + i * kLanes, sum);
    } else {
      PartVector{i * kLanes, width - i * kLanes}.write(output, sum);
    }
  }
}

template <int Bits, bool Weighted>
void sum_bags_of(const Bags job) {
  for (int64_t bag = 0; bag < job.bags; ++bag) {
    for (int64_t column = 0; column < job.columns; column += int64_t{kBagVectors} * kLanes) {
      with_count<kBagVectors>(vectors_for(job.columns - column), [&](auto vectors) {
        sum_bag_columns<Bits, decltype(vectors)::value, Weighted>(job, bag, column);
      });
    }
  }
}

inline void sum_bags(const Bags& job) {
  const bool weighted = job.weights != nullptr;
  switch (job.bits) {
    case 8:
      return weighted ? sum_bags_of<8, true>(job) : sum_bags_of<8, false>(job);
    case 4:
      return weighted ? sum_bags_of<4, true>(job) : sum_bags_of<4, false>(job);
    default:
      return weighted ? sum_bags_of<2, true>(job) : sum_bags_of<2, false>(job);
  }
}

}  // namespace samebits::SAMEBITS_ISA
