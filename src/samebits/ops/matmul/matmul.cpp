#include "samebits/ops/matmul/matmul.h"

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

constexpr int64_t kTaskColumns = 64;

}  // namespace

int64_t matrix_of(const Tensor& operand, const Shape& batch, int64_t index) {
  const Shape strides =
      broadcast_strides(operand.shape().slice(0, std::max(operand.rank() - 2, 0)), batch.rank());
  int64_t matrix = 0;
  for (int axis = batch.rank() - 1; axis >= 0; --axis) {
    matrix += index % batch[axis] * strides[axis];
    index /= batch[axis];
  }
  return matrix;
}

void matmul(const Context& context, const Tensor& a, const Tensor& b, Tensor& output) {
  if (output.count() == 0) {
    return;
  }
  const int64_t depth = a.shape().back();
  const int64_t rows = a.rank() > 1 ? a.shape()[a.rank() - 2] : 1;
  const int64_t columns = b.rank() > 1 ? b.shape().back() : 1;
  const Shape batch = output.shape().slice(0, std::max({a.rank(), b.rank(), 2}) - 2);
  const int64_t strips = ceil_div(columns, kTaskColumns);
  context.pool.for_ranges(batch.count() * strips, rows * depth, [&](int64_t begin, int64_t end) {
    const Kernels& kernels = context.kernels;
    PackedMatrix strip{WeightKind::kFloat32, 32, depth, kTaskColumns};
    BlockLayout layout;
    const auto packed = layout.add<std::byte>(kernels.packed_bytes(strip));
    const auto scratch = layout.add<std::byte>(kernels.scratch_bytes(strip, kBlockRows));
    std::byte* memory = thread_scratch(layout.bytes());
    strip.data = packed.in(memory);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t index = task / strips;
      const int64_t column = task % strips * kTaskColumns;
      strip.columns = std::min(kTaskColumns, columns - column);
      const float* left = a.data<float>() + matrix_of(a, batch, index) * rows * depth;
      const float* right = b.data<float>() + matrix_of(b, batch, index) * depth * columns;
      kernels.pack(strip, 0, {right + column, depth, strip.columns, columns, 1}, true);
      kernels.finish_packing(strip);
      for (int64_t row = 0; row < rows; row += kBlockRows) {
        float* corner = output.data<float>() + (index * rows + row) * columns + column;
        kernels.float_product({{left + row * depth, depth},
                               std::min(kBlockRows, rows - row),
                               strip,
                               0,
                               strip.columns,
                               scratch.in(memory),
                               {.output = corner, .output_stride = columns}});
      }
    }
  });
}

}  // namespace samebits
