// Row-wise packed tables, byte for byte as PyTorch and FBGEMM store them, and lookups in them.
//
// A row is its codes, lowest bits first, then a scale and a bias: float32 at 8 bits, float16 at 4
// and 2. A value is fma(code, scale, bias). calib/pack_table.h makes such tables.
#pragma once
#include <string_view>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

class RowFormat {
 public:
  // Both throw ValueError unless bits is 8, 4 or 2 and the sizes suit it.
  static RowFormat for_columns(int64_t bits, int64_t columns);
  static RowFormat of_packed(int64_t bits, const Tensor& packed);

  int bits() const { return bits_; }
  int64_t columns() const { return columns_; }
  int64_t code_bytes() const { return columns_ * bits_ / 8; }
  int64_t row_bytes() const { return code_bytes() + (has_half_parameters() ? 4 : 8); }
  bool has_half_parameters() const { return bits_ < 8; }
  float top_code() const { return static_cast<float>((1 << bits_) - 1); }

 private:
  RowFormat(int64_t bits, int64_t columns);

  int bits_;
  int64_t columns_;
};

// float32 [rows, columns]
Tensor unpack_rowwise(const Context& context, const Tensor& packed, int64_t bits);

struct BagOptions {
  std::string_view mode = "sum";  // or mean
  Tensor per_sample_weights = {};
  // The last offset ends the last bag, where otherwise the indices do.
  bool include_last_offset = false;
};

// float32 [bags, columns]. `offsets` holds the bags' starts in `indices`. An empty bag gives zeros.
Tensor embedding_bag(const Context& context, const Tensor& packed, int64_t bits,
                     const Tensor& indices, const Tensor& offsets, const BagOptions& options = {});

}  // namespace samebits
