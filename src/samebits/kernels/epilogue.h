// Finishes one panel of a product while its sums are still in the first-level cache.
#pragma once
#include "samebits/kernels/elementwise.h"

namespace samebits::SAMEBITS_ISA {

// `sum_of(row)` gives a row's 16 sums; `at` is the panel's position among the output's columns.
template <typename Position, typename SumOf>
void finish_rows(const Epilogue epilogue, int64_t rows, Position at, SumOf sum_of) {
  // Adding -0 changes nothing, not even a zero's sign.
  const F32 bias = epilogue.bias != nullptr ? at.read(epilogue.bias) : splat(-0.0F);
  const auto write = [&](int64_t row, F32 y) {
    const int64_t start = row * epilogue.output_stride;
    at.write(epilogue.output + start,
             epilogue.residual != nullptr ? y + at.read(epilogue.residual + start) : y);
  };
  if (epilogue.activation == Unary::kIdentity) {
    for (int64_t row = 0; row < rows; ++row) {
      write(row, sum_of(row) + bias);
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
