// PyTorch's choose_qparams_optimized: shrinks a row's range from either end, a step at a time.
#pragma once
#include <span>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

struct Interval {
  float low;
  float high;
};

// The smallest and largest element, and of zeros with either sign the first, as PyTorch has it.
// `low` is NaN if an element is not finite. An empty row gives zeros.
Interval extremes(const Kernels& kernels, std::span<const float> row);

class GreedySearch {
 public:
  // Throws ValueError for a setting out of range.
  GreedySearch(int64_t n_bins, double ratio, int64_t bit_width);

  // Narrows each row's range in `ranges`, which start as the rows' extremes.
  void run(const Kernels& kernels, const float* rows, int64_t columns,
           std::span<Interval> ranges) const;

 private:
  class Walk;

  Interval search_one(const Kernels& kernels, std::span<const float> row, Interval whole) const;
  void search_together(const Kernels& kernels, const float* rows, int64_t columns,
                       std::span<Interval> ranges) const;
  float bins_;
  float kept_bins_;
  float top_code_;
};

struct RowRanges {
  Tensor max;  // float32 [rows]
  Tensor min;
};

// Searches each row of a matrix.
RowRanges choose_qparams_rowwise(const Context& context, const Tensor& table,
                                 const GreedySearch& search);

// Searches the first `numel` elements of x, as one row.
RowRanges choose_qparams_optimized(const Context& context, const Tensor& x, int64_t numel,
                                   const GreedySearch& search);

}  // namespace samebits
