#include "samebits/ops/matmul/add_product.h"

#include "samebits/base/memory.h"
#include "samebits/ops/matmul/packed_weight.h"
#include "samebits/ops/matmul/product_parts.h"

namespace samebits {

namespace {

// So much of a block of rows stays in the second-level cache, and of a panel in the first.
constexpr int64_t kDepthAtOnce = 256;
constexpr int64_t kCopyStride = kDepthAtOnce + kPanelColumns;

// `part` has at most kBlockRows rows and kDepthAtOnce columns.
void copy_scaled(const Kernels& kernels, float factor, const WeightView<float>& part, float* to) {
  if (part.column_stride != 1) {
    kernels.transpose_floats({part.data, part.column_stride}, part.columns, part.depth, to,
                             kCopyStride);
  }
  for (int64_t row = 0; row < part.depth; ++row, to += kCopyStride) {
    const float* from = part.column_stride != 1 ? to : part.data + row * part.depth_stride;
    kernels.binary(Binary::kMul, from, 1, &factor, 0, part.columns, to);
  }
}

}  // namespace

void add_product(const Context& context, float factor, const WeightView<float>& a,
                 const WeightView<float>& b, const ProductSums& sums) {
  for (int64_t k = 0; k < b.depth && a.depth > 0; k += kDepthAtOnce) {
    const int64_t depth = std::min(kDepthAtOnce, b.depth - k);
    const PackedWeight packed(
        context, {b.data + k * b.depth_stride, depth, b.columns, b.depth_stride, b.column_stride});
    for_each_product_part(context.pool, a.depth, depth, b.columns, [&](const ProductPart& part) {
      const auto [first, count] = part.columns_of(b.columns);
      const int64_t column =
          std::max(first, sums.is_upper ? part.row / kPanelColumns * kPanelColumns : 0);
      if (column >= first + count) {
        return;
      }
      auto* rows = reinterpret_cast<float*>(
          thread_scratch(kBlockRows * kCopyStride * int64_t{sizeof(float)}));
      copy_scaled(context.kernels, factor,
                  {a.data + part.row * a.depth_stride + k * a.column_stride, part.rows, depth,
                   a.depth_stride, a.column_stride},
                  rows);
      float* own = sums.data + part.row * sums.stride + column;
      packed.multiply({rows, kCopyStride}, part.rows, column, first + count - column,
                      {.residual = own, .output = own, .output_stride = sums.stride});
    });
  }
}

}  // namespace samebits
