#include "samebits/quantize/weight_rows.h"

#include "samebits/base/checked.h"
#include "samebits/files/file.h"
#include "samebits/kernels/kernels.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/strided.h"

namespace samebits {

Tensor WeightRows::read(ThreadPool& pool, int64_t first, int64_t rows) const {
  Shape shape = stored.shape();
  const Shape strides = shape.strides();
  const int axis = is_swapped ? 1 : 0;
  shape[axis] = std::min(rows, count() - first);
  const std::byte* start = stored.data() + first * strides[axis] * size_of(stored.dtype());
  Tensor part(stored.dtype(), shape, start, stored.owner());
  if (is_swapped) {
    part = Tensor(stored.dtype(), shape);
    copy_strided(pool, start, strides, part);
    part = swap_first_axes(pool, part);
  }
  return cast(pool, part, DType::kFloat32).reshaped({shape[axis], row_size()});
}

Tensor WeightRows::sample(ThreadPool& pool, int64_t most) const {
  const int64_t step = ceil_div(count(), most);
  Tensor rows(DType::kFloat32, {ceil_div(count(), step), row_size()});
  for (int64_t row = 0; row < rows.shape()[0]; ++row) {
    std::copy_n(read(pool, row * step, 1).data<float>(), row_size(),
                rows.data<float>() + row * row_size());
  }
  return rows;
}

void WeightRows::for_each_strip(ThreadPool& pool, FunctionRef<void(int64_t, Tensor&)> visit) const {
  constexpr int64_t kStripElements = int64_t{1} << 22;
  const int64_t rows = round_up(ceil_div(kStripElements, row_size()), kTrellisOutputs);
  for (int64_t first = 0; first < count(); first += rows) {
    Tensor strip = read(pool, first, rows);
    visit(first, strip);
  }
  release_pages(stored);
}

Tensor swap_first_axes(ThreadPool& pool, const Tensor& tensor) {
  Shape order{1, 0};
  for (int axis = 2; axis < tensor.rank(); ++axis) {
    order.push_back(axis);
  }
  return transpose(pool, tensor, order);
}

}  // namespace samebits
