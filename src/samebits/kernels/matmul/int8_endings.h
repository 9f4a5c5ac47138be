// How a tile of the int8 product starts its sums, and what it does with them. `Row` is an array of
// one row's vectors.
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
  template <int Panels>
  void finish(int64_t row, const I32 (&vectors)[Panels]) const {
    unrolled<Panels>([&]<int Panel>(Count<Panel>) {
      store(sums + row * kInt8TileWidth + Panel * kPanelColumns, vectors[Panel]);
    });
  }

  int32_t* sums;  // [rows][kInt8TileWidth]
  const int32_t* column_sums;
};

// The next two do the commonest jobs of finish_int8 while a bundle is still in registers. Its
// stores then wait for memory behind the next tile's work.
static_assert(kBundleVectors == 1 || !kMultipliesSignedCodes);

template <typename Row>
Bundle<I32> as_bundle(const Row& vectors) {
  return bundle_of([&]<int Part>(Count<Part>) { return vectors[Part]; });
}

struct CodeEnding {
  static bool serves(const PanelProduct& product) {
    return product.finish.codes != nullptr && product.one_zero_point;
  }
  CodeEnding(const PanelProduct& product, WholeBundle at)
      : starts(at.read(product.finish.code_bias) +
               splat(-product.row_parameters->zero_point) * at.read(product.column_sums)),
        multipliers(at.read(product.finish.multipliers)),
        requantize(product.finish.range),
        codes(product.finish.codes + at.at),
        stride(product.finish.epilogue.output_stride) {}

  I32 start(int64_t /*row*/, int64_t panel) const { return starts.parts[panel]; }
  template <typename Row>
  void finish(int64_t row, const Row& vectors) const {
    requantize.store_bundle(to_float(as_bundle(vectors)), multipliers, codes + row * stride);
  }

  Bundle<I32> starts;
  Bundle<F32> multipliers;
  Requantize requantize;
  uint8_t* codes;
  int64_t stride;
};

struct FloatEnding {
  static bool serves(const PanelProduct& product) {
    const Epilogue& epilogue = product.finish.epilogue;
    return product.finish.codes == nullptr && product.finish.sums == nullptr &&
           epilogue.earlier_tiles == nullptr &&
           (epilogue.activation == Unary::kIdentity || epilogue.activation == Unary::kRelu);
  }
  FloatEnding(const PanelProduct& product, WholeBundle at)
      : negated_sums(splat(-1) * at.read(product.column_sums)),
        scales(at.read(product.finish.scales)),
        bias(read_or(at, product.finish.epilogue.bias, -0.0F)),
        writer(product.finish.epilogue, product.rows),
        rows(product.row_parameters),
        at(at),
        is_relu(product.finish.epilogue.activation == Unary::kRelu) {}

  I32 start(int64_t row, int64_t panel) const {
    return splat(rows[row].zero_point) * negated_sums.parts[panel];
  }
  template <typename Row>
  void finish(int64_t row, const Row& vectors) const {
    const auto y = to_float(as_bundle(vectors)) * (splat(rows[row].scale) * scales) + bias;
    writer.write(row, at, is_relu ? relu(y) : y);
  }

  Bundle<I32> negated_sums;
  Bundle<F32> scales;
  Bundle<F32> bias;
  RowWriter writer;
  const RowQuantization* rows;
  WholeBundle at;
  bool is_relu;
};

}  // namespace samebits::SAMEBITS_ISA
