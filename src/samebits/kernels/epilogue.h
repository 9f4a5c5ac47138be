// Finishes one panel of a product while its sums are still in the first-level cache.
#pragma once
#include "samebits/kernels/elementwise.h"
#include "samebits/kernels/quantize.h"

namespace samebits::SAMEBITS_ISA {

// A row's part of a panel is one cache line, too far from the next for the hardware to foresee.
// So a later row's is fetched to the first-level cache, and the next panel's to the second.
// Unless it is inlined early, g++ finds that it has no effect, and drops it.
[[gnu::always_inline]] inline void fetch_ahead(const float* line, int64_t stride) {
  constexpr int64_t kRowsAhead = 6;
  __builtin_prefetch(line + kRowsAhead * stride);
  __builtin_prefetch(line + kLanes, 0, 2);
}

// `sum_of(row)` gives a row's 16 sums; `at` is the panel's position among the output's columns.
template <typename Position, typename SumOf>
void finish_rows(const Epilogue epilogue, int64_t rows, Position at, SumOf sum_of) {
  // Adding -0 changes nothing, not even a zero's sign.
  const F32 bias = epilogue.bias != nullptr ? at.read(epilogue.bias) : splat(-0.0F);
  const F32 low = splat(epilogue.bounds.low);
  const F32 high = splat(epilogue.bounds.high);
  const bool is_bounded = epilogue.bounds.low != -kInfinity || epilogue.bounds.high != kInfinity;
  const auto write = [&](int64_t row, F32 y) {
    const int64_t start = row * epilogue.output_stride;
    fetch_ahead(epilogue.output + start + at.at, epilogue.output_stride);
    if (epilogue.residual != nullptr) {
      fetch_ahead(epilogue.residual + start + at.at, epilogue.output_stride);
    }
    const F32 sum = epilogue.residual != nullptr ? y + at.read(epilogue.residual + start) : y;
    at.write(epilogue.output + start, is_bounded ? min(high, max(low, sum)) : sum);
  };
  if (epilogue.activation == Unary::kIdentity || epilogue.activation == Unary::kRelu) {
    const bool is_relu = epilogue.activation == Unary::kRelu;
    for (int64_t row = 0; row < rows; ++row) {
      const F32 y = sum_of(row) + bias;
      write(row, is_relu ? relu(y) : y);
    }
    return;
  }
  alignas(64) float values[kBlockRows * kLanes];
  for (int64_t row = 0; row < rows; ++row) {
    store(values + row * kLanes, sum_of(row) + bias);
  }
  unary(epilogue.activation, values, rows * kLanes, values);
  for (int64_t row = 0; row < rows; ++row) {
    write(row, load(values + row * kLanes));
  }
}

// The same for exact sums, which are `sum_of(row) + offsets`.
template <typename Position, typename SumOf, typename ScaleOf>
[[gnu::flatten]] void finish_sums(const SumFinish& finish, int64_t rows, Position at, I32 offsets,
                                  SumOf sum_of, ScaleOf scale_of) {
  const int64_t stride = finish.epilogue.output_stride;
  if (uint8_t* codes = finish.codes; codes != nullptr) {
    const Requantize requantize(finish.range);
    const F32 multipliers = at.read(finish.multipliers);
    const I32 bias = offsets + at.read(finish.code_bias);
    const auto biased = [&](int64_t row) { return to_float(sum_of(row) + bias); };
    int64_t row = 0;
    for (; at.count == kLanes && row + 2 <= rows; row += 2) {
      uint8_t pair[2 * kLanes];
      requantize.store_pair(biased(row), biased(row + 1), multipliers, pair);
      __builtin_memcpy(codes + row * stride + at.at, pair, kLanes);
      __builtin_memcpy(codes + (row + 1) * stride + at.at, pair + kLanes, kLanes);
    }
    for (; row < rows; ++row) {
      at.write(codes + row * stride, requantize(biased(row), multipliers));
    }
  } else if (finish.sums != nullptr) {
    for (int64_t row = 0; row < rows; ++row) {
      at.write(finish.sums + row * stride, sum_of(row) + offsets);
    }
  } else {
    const F32 scales = at.read(finish.scales);
    const float* earlier = finish.epilogue.earlier_tiles;
    finish_rows(finish.epilogue, rows, at, [=](int64_t row) {
      const F32 sum = to_float(sum_of(row) + offsets);
      const F32 scale = splat(scale_of(row)) * scales;
      return earlier != nullptr ? fma(sum, scale, at.read(earlier + row * stride)) : sum * scale;
    });
  }
}

// Calls body(position) for the panel that starts at `column`.
template <typename Body>
void at_panel(int64_t column, int64_t columns, Body body) {
  if (column + kLanes <= columns) {
    body(WholeVector{column});
  } else {
    body(PartVector{column, columns - column});
  }
}

}  // namespace samebits::SAMEBITS_ISA
