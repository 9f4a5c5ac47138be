// What every int8 product does with a panel's sums: takes the zero points off, and finishes them.
#pragma once
#include "samebits/kernels/epilogue.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int64_t kQuadBytes = kQuad * kPanelColumns;
inline constexpr int64_t kInt8TileWidth = kInt8TilePanels * kPanelColumns;

// The sums, [rows][kInt8TileWidth], are those of codes less centre_of(the row's zero point).
template <typename Position, typename CentreOf>
[[gnu::flatten]] void finish_int8_panel(const Int8Product& product, int32_t* sums, Position at,
                                        CentreOf centre_of) {
  const I32 column_sums = load(product.column_sums + at.at);
  const RowQuantization* rows = product.row_parameters;
  const auto shift_of = [=](int64_t row) {
    return centre_of(rows[row].zero_point) - rows[row].zero_point;
  };
  const int64_t count = product.rows;
  if (product.column_zero_points != nullptr) {
    const I32 zero_points = load(product.column_zero_points + at.at);
    for (int64_t row = 0; row < count; ++row) {
      int32_t* at_row = sums + row * kInt8TileWidth;
      store(at_row, load(at_row) + splat(-product.row_sums[row]) * zero_points);
    }
  }
  for (int64_t row = 0; !product.one_zero_point && row < count; ++row) {
    int32_t* at_row = sums + row * kInt8TileWidth;
    store(at_row, load(at_row) + splat(shift_of(row)) * column_sums);
  }
  finish_sums(
      product.finish, count, at, splat(product.one_zero_point ? shift_of(0) : 0) * column_sums,
      [=](int64_t row) { return load(sums + row * kInt8TileWidth); },
      [=](int64_t row) { return rows[row].scale; });
}

}  // namespace samebits::SAMEBITS_ISA
