#include "samebits/quantize/weight_rows.h"

#include "samebits/base/checked.h"
#include "samebits/files/file.h"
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

void WeightRows::for_each_strip(ThreadPool& pool, FunctionRef<void(int64_t, Tensor&)> visit) const {
  constexpr int64_t kStripElements = int64_t{1} << 22;
  const int64_t rows = round_up(ceil_div(kStripElements, row_size()), 8);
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
