// What every int8 product does with a panel's sums: takes the zero points off, and finishes them.
#pragma once
#include "samebits/kernels/matmul/epilogue.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int64_t kQuadBytes = kQuad * kPanelColumns;
inline constexpr int64_t kInt8TileWidth = kInt8TilePanels * kPanelColumns;

// The sums, [rows][kInt8TileWidth], are those of codes less
// centre_of(the row's zero point).
template <typename Position, typename CentreOf>
[[gnu::flatten]] void finish_int8(const Int8Product& product, int64_t rows, int32_t* sums,
                                  Position at, CentreOf centre_of) {
  const auto column_sums = whole(at).read(product.column_sums + at.at);
  const RowQuantization* parameters = product.row_parameters;
  const auto sums_of = [=](int64_t row) { return sums + row * kInt8TileWidth; };
  const auto shift_of = [=](int64_t row) {
    return splat(centre_of(parameters[row].zero_point) - parameters[row].zero_point);
  };
  if (product.column_zero_points != nullptr) {
    const auto zero_points = whole(at).read(product.column_zero_points + at.at);
    for (int64_t row = 0; row < rows; ++row) {
      whole(at).write(sums_of(row),
                      whole(at).read(sums_of(row)) + splat(-product.row_sums[row]) * zero_points);
    }
  }
  const bool is_shared = product.one_zero_point;
  // For a single vector, a pass of its own is cheaper than a branch in the next.
  constexpr bool kShiftsFirst = kLanesOf<Position> == kLanes;
  for (int64_t row = 0; kShiftsFirst && !is_shared && row < rows; ++row) {
    whole(at).write(sums_of(row), whole(at).read(sums_of(row)) + shift_of(row) * column_sums);
  }
  finish_sums(
      product.finish, rows, at, (is_shared ? shift_of(0) : splat(0)) * column_sums,
      [=](int64_t row) {
        const auto sum = whole(at).read(sums_of(row));
        return kShiftsFirst || is_shared ? sum : sum + shift_of(row) * column_sums;
      },
      [=](int64_t row) { return parameters[row].scale; });
}

}  // namespace samebits::SAMEBITS_ISA
