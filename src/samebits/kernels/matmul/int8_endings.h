// How a tile of the int8 product starts its sums, and what it does with them.
#pragma once
#include "samebits/kernels/matmul/int8_finish.h"

namespace samebits::SAMEBITS_ISA {

// Stores the sums for finish_int8, which serves every kind of output.
struct KeptSums {
  I32 start(int64_t /*row*/, int64_t panel) const {
    // What signed products will lack, so that the sums are those of the unsigned codes.
    return kMultipliesSignedCodes ? splat(kCodeOffset) * load(column_sums + panel * kLanes)
                                  : splat(0);
  }
  template <int Rows, int Panels>
  void finish(int64_t row, const I32 (&tile)[Rows][Panels]) const {
    int32_t* const first = sums + row * kInt8TileWidth;
    unrolled<Rows * Panels>([&]<int I>(Count<I>) {
      store(first + I / Panels * kInt8TileWidth + I % Panels * kPanelColumns,
            tile[I / Panels][I % Panels]);
    });
  }

  int32_t* sums;  // [rows][kInt8TileWidth]
  const int32_t* column_sums;
};

// The next two do the commonest jobs of finish_int8 while a bundle is still in registers. Its
// stores then wait for memory behind the next tile's work.
static_assert(kBundleVectors == 1 || !kMultipliesSignedCodes);

// A tile's vectors from those of row First on. The last row stands in for those that are missing.
template <int First, int Rows, int Panels>
Bundle<I32> bundle_from(const I32 (&tile)[Rows][Panels]) {
  return bundle_of([&]<int Part>(Count<Part>) {
    return tile[First + Part / Panels < Rows ? First + Part / Panels : Rows - 1][Part % Panels];
  });
}

// The next bundle's parameters have long left the caches.
template <typename... Arrays>
[[gnu::always_inline]] inline void fetch_parameters(int64_t column, const Arrays*... arrays) {
#pragma GCC unroll 4
  for (int64_t at = kBundleLanes; at < 2 * kBundleLanes; at += kLanes) {
    (__builtin_prefetch(arrays + column + at), ...);
  }
}

template <int Panels>
struct CodeEnding {
  static constexpr int kPanels = Panels;

  static bool serves(const PanelProduct& product) {
    return product.finish.codes != nullptr && product.one_zero_point;
  }
  CodeEnding(const PanelProduct& product, int64_t column)
      : starts(repeated(product.finish.code_bias + column) +
               splat(-product.row_parameters->zero_point) * repeated(product.column_sums + column)),
        multipliers(repeated(product.finish.multipliers + column)),
        requantize(product.finish.range),
        codes(product.finish.codes + column),
        stride(product.finish.epilogue.output_stride),
        only_saturates(
            product.finish.range.zero_point == 0 && product.finish.range.lowest == 0 &&
            product.finish.range.highest == UINT8_MAX &&
            reduce_max(fold_parts(abs(multipliers), [](F32 a, F32 b) { return max(a, b); })) < 1) {
    fetch_parameters(column, product.finish.code_bias, product.column_sums,
                     product.finish.multipliers);
  }

  template <typename T>
  static auto repeated(const T* array) {
    return bundle_of(
        [=]<int Part>(Count<Part>) { return load(array + Part % Panels * kPanelColumns); });
  }

  I32 start(int64_t /*row*/, int64_t panel) const { return starts.parts[panel]; }
  template <int Rows>
  void finish(int64_t row, const I32 (&tile)[Rows][Panels]) const {
    constexpr int kTogether = 4 / Panels;
    const auto write = [&, to = codes + row * stride, step = stride](auto narrowed) {
      unrolled<(Rows + kTogether - 1) / kTogether>([&]<int Group>(Count<Group>) {
        constexpr int kFirst = Group * kTogether;
        store_narrowed<Panels, (Rows - kFirst < kTogether ? Rows - kFirst : kTogether)>(
            to + kFirst * step, narrowed(to_float(bundle_from<kFirst>(tile))), step);
      });
    };
    if (only_saturates) {
      write([own = multipliers](const auto& sums) {
        return narrow_bundle(to_int(sums * own).parts);
      });
    } else {
      write([&](const auto& sums) { return requantize.narrowed(sums, multipliers); });
    }
  }

  Bundle<I32> starts;
  Bundle<F32> multipliers;
  Requantize requantize;
  uint8_t* codes;
  int64_t stride;
  // As after a ReLU. No product then leaves int32, and narrowing does all the clamping.
  bool only_saturates;
};

struct FloatEnding {
  static constexpr int kPanels = kBundleVectors;

  static bool serves(const PanelProduct& product) {
    const Epilogue& epilogue = product.finish.epilogue;
    return product.finish.codes == nullptr && product.finish.sums == nullptr &&
           epilogue.earlier_tiles == nullptr &&
           (epilogue.activation == Unary::kIdentity || epilogue.activation == Unary::kRelu ||
            epilogue.activation == Unary::kCoarseGelu);
  }
  FloatEnding(const PanelProduct& product, int64_t column)
      : at{column},
        negated_sums(splat(-1) * at.read(product.column_sums)),
        scales(at.read(product.finish.scales)),
        bias(read_or(at, product.finish.epilogue.bias, -0.0F)),
        writer(product.finish.epilogue, product.rows),
        rows(product.row_parameters),
        activation(product.finish.epilogue.activation) {
    const float* own_bias = product.finish.epilogue.bias;
    fetch_parameters(column, product.column_sums, product.finish.scales,
                     own_bias != nullptr ? own_bias : product.finish.scales);
  }

  I32 start(int64_t row, int64_t panel) const {
    return splat(rows[row].zero_point) * negated_sums.parts[panel];
  }
  template <int Rows>
  void finish(int64_t first, const I32 (&tile)[Rows][kPanels]) const {
    unrolled<Rows>([&]<int Row>(Count<Row>) {
      const int64_t row = first + Row;
      const auto y = to_float(bundle_from<Row>(tile)) * (splat(rows[row].scale) * scales) + bias;
      writer.write(row, at,
                   activation == Unary::kIdentity ? y
                   : activation == Unary::kRelu   ? relu(y)
                                                  : coarse_gelu(y));
    });
  }

  WholeBundle at;
  Bundle<I32> negated_sums;
  Bundle<F32> scales;
  Bundle<F32> bias;
  RowWriter writer;
  const RowQuantization* rows;
  Unary activation;
};

}  // namespace samebits::SAMEBITS_ISA
