// The matrix product of linear algebra: of views, and added to what is there.
#pragma once
#include "samebits/ops/context.h"

namespace samebits {

// A matrix of rows that lie `stride` apart.
inline WeightView<float> matrix_view(const float* data, int64_t rows, int64_t columns,
                                     int64_t stride) {
  return {data, rows, columns, stride, 1};
}
inline WeightView<float> transposed_view(const WeightView<float>& matrix) {
  return {matrix.data, matrix.columns, matrix.depth, matrix.column_stride, matrix.depth_stride};
}

struct ProductSums {
  float* data;
  int64_t stride;
  // The sums below the diagonal are not needed, and are left with any values.
  bool is_upper = false;
};

// sums += (factor * a) b, with the same bytes on every backend and for any number of threads. The
// rows or the columns of `a` are contiguous.
void add_product(const Context& context, float factor, const WeightView<float>& a,
                 const WeightView<float>& b, const ProductSums& sums);

}  // namespace samebits
