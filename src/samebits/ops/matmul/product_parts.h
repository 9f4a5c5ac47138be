// Splits a matrix product among threads.
#pragma once
#include <utility>

#include "samebits/base/thread_pool.h"

namespace samebits {

// Threads get columns in multiples of this, which is whole tiles of the widest backend.
inline constexpr int64_t kColumnUnit = 64;
// Fewer multiplications do not repay a task.
inline constexpr int64_t kMinTaskProducts = int64_t{1} << 17;

// A task's share of a product: a block of rows, and one of `parts` shares of the columns.
struct ProductPart {
  // The first of this part's columns, and their number.
  std::pair<int64_t, int64_t> columns_of(int64_t columns) const;

  int64_t row;
  int64_t rows;
  int64_t part;
  int64_t parts;
};

// Covers a float or integer product with parts, on the pool's threads.
void for_each_product_part(ThreadPool& pool, int64_t rows, int64_t depth, int64_t columns,
                           FunctionRef<void(const ProductPart&)> body);

}  // namespace samebits
