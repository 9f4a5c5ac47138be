#include "samebits/ops/matmul/product_parts.h"

#include <algorithm>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/kernels/kernels.h"

namespace samebits {

namespace {

// Threads get rows in multiples of this, which no backend has to pad.
constexpr int64_t kRowUnit = 8;
constexpr int64_t kMinTaskProducts = int64_t{1} << 17;
constexpr int64_t kBlocksThatBalance = 4;

}  // namespace

std::pair<int64_t, int64_t> ProductPart::columns_of(int64_t columns) const {
  const int64_t units = ceil_div(columns, kColumnUnit);
  const int64_t begin = units * part / parts * kColumnUnit;
  return {begin, std::max<int64_t>(
                     std::min(columns, units * (part + 1) / parts * kColumnUnit) - begin, 0)};
}

// Splitting columns repeats the work on the input, so it only evens out a small number of blocks.
// Blocks shrink only when there are more threads than that can fill.
void for_each_product_part(ThreadPool& pool, int64_t rows, int64_t depth, int64_t columns,
                           FunctionRef<void(const ProductPart&)> body) {
  if (rows == 0 || columns == 0) {
    return;
  }
  const int64_t threads = pool.threads();
  const int64_t wanted_blocks =
      std::max(ceil_div(rows, kBlockRows), std::min(threads / ceil_div(columns, kColumnUnit),
                                                    rows * depth * columns / kMinTaskProducts));
  const int64_t block_rows = round_up(ceil_div(rows, wanted_blocks), kRowUnit);
  const int64_t blocks = ceil_div(rows, block_rows);
  const int64_t even =
      blocks >= kBlocksThatBalance * threads ? 1 : threads / std::gcd(blocks, threads);
  const int64_t worthwhile =
      std::min(block_rows * depth * columns / kMinTaskProducts, ceil_div(columns, kColumnUnit));
  const int64_t parts = std::clamp<int64_t>(worthwhile, 1, even);
  pool.run(blocks * parts, [&](int64_t task) {
    const int64_t row = task / parts * block_rows;
    body({row, std::min(block_rows, rows - row), task % parts, parts});
  });
}

}  // namespace samebits
