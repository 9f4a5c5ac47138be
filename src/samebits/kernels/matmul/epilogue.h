// Finishes some columns of a product while its sums are still in the first-level cache.
#pragma once
#include "samebits/kernels/elementwise.h"
#include "samebits/kernels/quantize.h"

namespace samebits::SAMEBITS_ISA {

// Does what follows the activation, for one row at a time.
class RowWriter {
 public:
  RowWriter(const Epilogue& epilogue, int64_t rows)
      : epilogue_(epilogue),
        is_bounded_(epilogue.bounds.low != -kInfinity || epilogue.bounds.high != kInfinity),
        has_later_rows_(rows > kRowsAhead) {}

  template <typename Position, typename Floats>
  void write(int64_t row, Position at, Floats y) const {
    const int64_t start = row * epilogue_.output_stride;
    fetch_ahead<kLanesOf<Position>>(epilogue_.output + start + at.at);
    if (epilogue_.residual != nullptr) {
      fetch_ahead<kLanesOf<Position>>(epilogue_.residual + start + at.at);
      y = y + at.read(epilogue_.residual + start);
    }
    const auto [low, high] = epilogue_.bounds;
    at.write(epilogue_.output + start, is_bounded_ ? min(splat(high), max(splat(low), y)) : y);
  }

 private:
  static constexpr int64_t kRowsAhead = 6;

  // Rows lie too far apart for the hardware to foresee. So a later row is fetched to the
  // first-level cache, and a lone panel's neighbour to the second. Unless this is inlined early,
  // g++ finds that it has no effect, and drops it.
  template <int64_t Width>
  [[gnu::always_inline]] void fetch_ahead(const float* lines) const {
    if (!has_later_rows_) {
      return;
    }
#pragma GCC unroll 4
    for (int64_t at = 0; at < Width; at += kLanes) {
      __builtin_prefetch(lines + kRowsAhead * epilogue_.output_stride + at);
    }
    if constexpr (Width == kLanes) {
      __builtin_prefetch(lines + Width, 0, 2);
    }
  }

  Epilogue epilogue_;
  bool is_bounded_;
  bool has_later_rows_;
};

// `at` is a position among the output's columns, and `sum_of(row)` gives a row's sums there.
template <typename Position, typename SumOf>
[[gnu::flatten]] void finish_rows(const Epilogue& epilogue, int64_t rows, Position at,
                                  SumOf sum_of) {
  constexpr int64_t kWidth = kLanesOf<Position>;
  // Adding -0 changes nothing, not even a zero's sign.
  const auto bias = read_or(at, epilogue.bias, -0.0F);
  const auto write_rows = [&, writer = RowWriter(epilogue, rows)](auto activated) {
    for (int64_t row = 0; row < rows; ++row) {
      writer.write(row, at, activated(row));
    }
  };
  if (epilogue.activation == Unary::kIdentity || epilogue.activation == Unary::kRelu) {
    return write_rows([&, is_relu = epilogue.activation == Unary::kRelu](int64_t row) {
      const auto y = sum_of(row) + bias;
      return is_relu ? relu(y) : y;
    });
  }
  if (epilogue.activation == Unary::kCoarseGelu) {
    return write_rows([&](int64_t row) { return coarse_gelu(sum_of(row) + bias); });
  }
  if constexpr (kWidth > kLanes) {
    if (epilogue.activation == Unary::kGelu) {
      return write_rows([&](int64_t row) { return gelu(sum_of(row) + bias); });
    }
  }
  alignas(64) float values[kBlockRows * kWidth];
  for (int64_t row = 0; row < rows; ++row) {
    whole(at).write(values + row * kWidth, sum_of(row) + bias);
  }
  unary(epilogue.activation, values, rows * kWidth, values);
  write_rows([&](int64_t row) { return whole(at).read(values + row * kWidth); });
}

// The same for exact sums, which are `sum_of(row) + offsets`.
template <typename Position, typename Integers, typename SumOf, typename ScaleOf>
[[gnu::flatten]] void finish_sums(const SumFinish& finish, int64_t rows, Position at,
                                  Integers offsets, SumOf sum_of, ScaleOf scale_of) {
  const int64_t stride = finish.epilogue.output_stride;
  if (uint8_t* codes = finish.codes; codes != nullptr) {
    const Requantize requantize(finish.range);
    const auto multipliers = at.read(finish.multipliers);
    const Integers bias = offsets + at.read(finish.code_bias);
    const auto biased = [&](int64_t row) { return to_float(sum_of(row) + bias); };
    if constexpr (kIsBundle<Integers>) {
      for (int64_t row = 0; row < rows; ++row) {
        requantize.store_bundle(biased(row), multipliers, codes + row * stride + at.at);
      }
    } else {
      int64_t row = 0;
      for (; kBundleVectors == 1 && at.count == kLanes && row + 2 <= rows; row += 2) {
        uint8_t pair[2 * kLanes];
        requantize.store_pair(biased(row), biased(row + 1), multipliers, pair);
        __builtin_memcpy(codes + row * stride + at.at, pair, kLanes);
        __builtin_memcpy(codes + (row + 1) * stride + at.at, pair + kLanes, kLanes);
      }
      for (; row < rows; ++row) {
        at.write(codes + row * stride, requantize(biased(row), multipliers));
      }
    }
  } else if (finish.sums != nullptr) {
    for (int64_t row = 0; row < rows; ++row) {
      at.write(finish.sums + row * stride, sum_of(row) + offsets);
    }
  } else {
    const auto scales = at.read(finish.scales);
    const float* earlier = finish.epilogue.earlier_tiles;
    finish_rows(finish.epilogue, rows, at, [=](int64_t row) {
      const auto sum = to_float(sum_of(row) + offsets);
      const auto scale = splat(scale_of(row)) * scales;
      return earlier != nullptr ? fma(sum, scale, at.read(earlier + row * stride)) : sum * scale;
    });
  }
}

// Finishes float sums, [rows][kBundleLanes], whose first column is the output's `column`.
[[gnu::noinline]] inline void finish_floats(const Epilogue& epilogue, int64_t rows, int64_t column,
                                            int64_t columns, const float* sums) {
  for_each_bundle(column, smaller(column + kBundleLanes, columns), [&](auto at) {
    finish_rows(epilogue, rows, at, [=](int64_t row) {
      return whole(at).read(sums + row * kBundleLanes + at.at - column);
    });
  });
}

// The same for whole rows of sums that stand in the output.
[[gnu::noinline]] inline void finish_in_place(const Epilogue& epilogue, int64_t rows,
                                              int64_t columns) {
  for_each_bundle(0, columns, [&](auto at) {
    finish_rows(epilogue, rows, at, [&](int64_t row) {
      return at.read(epilogue.output + row * epilogue.output_stride);
    });
  });
}

}  // namespace samebits::SAMEBITS_ISA
