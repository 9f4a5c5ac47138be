// What every int8 product does with a panel's sums: takes the zero points off, and finishes them.
#pragma once
#include "samebits/kernels/matmul/epilogue.h"
#include "samebits/kernels/matmul/panels.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int64_t kInt8TileWidth = kInt8TilePanels * kPanelColumns;

// An Int8Product, and where the layout has the columns that it multiplies by.
struct PanelProduct : Int8Product {
  explicit PanelProduct(const Int8Product& product)
      : Int8Product(product),
        quads(quads_of(weights)),
        panels(panel_of<int8_t>(weights, column / kLanes)),
        column_sums(column_sums_of(weights) + column),
        column_zero_points(weights.zero_points != nullptr ? weights.zero_points + column
                                                          : nullptr) {}

  int64_t quads;
  const int8_t* panels;
  const int32_t* column_sums;
  const uint8_t* column_zero_points;
};

// `sums`, [rows][kInt8TileWidth], are of the weights times (code - centre_of(row's zero point)).
template <typename Position, typename CentreOf>
[[gnu::flatten]] void finish_int8(const PanelProduct& product, int64_t rows, int32_t* sums,
                                  Position at, CentreOf centre_of) {
  const auto column_sums = whole(at).read(product.column_sums + at.at);
  const RowQuantization* parameters = product.row_parameters;
  const auto sums_of = [=](int64_t row) { return sums + row * kInt8TileWidth; };
  const auto shift_of = [=](int64_t row) {
    return splat(centre_of(parameters[row].zero_point) - parameters[row].zero_point);
  };
  if (product.column_zero_points != nullptr) {
    const auto zero_points =
        whole(at).read(product.column_zero_points + at.at) + splat(-kCodeOffset);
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
