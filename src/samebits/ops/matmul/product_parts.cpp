#include "samebits/ops/matmul/product_parts.h"

#include <algorithm>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/kernels/kernels.h"

namespace samebits {

namespace {

// No block is made smaller than this for the sake of more threads.
constexpr int64_t kFewestRows = 8;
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
  const int64_t blocks =
      std::max(ceil_div(rows, kBlockRows),
               std::min({threads / ceil_div(columns, kColumnUnit),
                         rows * depth * columns / kMinTaskProducts, ceil_div(rows, kFewestRows)}));
  const int64_t block_rows = ceil_div(rows, blocks);
  const int64_t even =
      blocks >= kBlocksThatBalance * threads ? 1 : threads / std::gcd(blocks, threads);
  const int64_t worthwhile =
      std::min(block_rows * depth * columns / kMinTaskProducts, ceil_div(columns, kColumnUnit));
  const int64_t parts = std::clamp<int64_t>(worthwhile, 1, even);
  pool.run(blocks * parts, [&](int64_t task) {
    const int64_t block = task / parts;
    const int64_t row = rows * block / blocks;
    body({row, rows * (block + 1) / blocks - row, task % parts, parts});
  });
}

}  // namespace samebits
