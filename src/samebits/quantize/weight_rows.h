// Reads a layer's float weight a few rows at a time, so that a large one is never whole in float32.
#pragma once
#include "samebits/base/thread_pool.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// The weight as a matrix with a row for each output of the layer, or for each entry of a table.
struct WeightRows {
  int64_t count() const { return stored.shape()[is_swapped ? 1 : 0]; }
  int64_t row_size() const { return stored.count() / count(); }
  // Up to `rows` rows from `first` on, as float32. The result may share the stored elements.
  Tensor read(ThreadPool& pool, int64_t first, int64_t rows) const;
  // At most `most` rows, evenly spread, as float32.
  Tensor sample(ThreadPool& pool, int64_t most) const;
  // Visits all rows in order, in strips of a multiple of kTrellisOutputs, then releases the mapped
  // pages.
  void for_each_strip(ThreadPool& pool, FunctionRef<void(int64_t first, Tensor& rows)> visit) const;

  // Of any floating dtype, with two axes or more.
  Tensor stored;
  // Whether the rows lie along the second axis of `stored`, and not the first.
  bool is_swapped = false;
};

Tensor swap_first_axes(ThreadPool& pool, const Tensor& tensor);

}  // namespace samebits
