// Makes the row-wise tables of ops/table.h.
#pragma once
#include "samebits/ops/table.h"

namespace samebits {

// `table` is [rows, columns] of any floating dtype; the result is uint8 [rows, bytes]. `method` is
// minmax, greedy or best. When a large table is packed in pieces, `first_row` keeps the row numbers
// in errors right.
Tensor pack_rowwise(const Context& context, const Tensor& table, int64_t bits,
                    std::string_view method, int64_t first_row = 0);

}  // namespace samebits
