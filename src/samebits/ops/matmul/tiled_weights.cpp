#include "samebits/ops/matmul/tiled_weights.h"

#include <algorithm>
#include <cstring>

#include "samebits/base/memory.h"
#include "samebits/formats/format.h"
#include "samebits/ops/requantize.h"

namespace samebits {

int32_t TiledWeights::zero_point_at(int64_t row, int64_t k) const {
  const int64_t given = zero_point ? zero_point.integer_at(row * scale.shape()[1] + k / block) : 0;
  const int32_t offset = is_nibbles() ? kNibbleOffset : kCodeOffset;
  return static_cast<int32_t>(given) - (codes.dtype() == DType::kUInt8 ? offset : 0);
}

void TiledWeights::read_row(int64_t row, int8_t* to) const {
  auto* bytes = reinterpret_cast<uint8_t*>(to);
  const bool is_signed = codes.dtype() == DType::kInt8;
  if (is_nibbles()) {
    unpack_codes(codes.data<uint8_t>() + row * depth / 2, depth, 4, is_signed, bytes);
    std::for_each_n(to, is_signed ? 0 : depth, [](int8_t& code) { code -= kNibbleOffset; });
  } else if (is_signed) {
    std::memcpy(to, codes.data() + row * depth, depth);
  } else {
    flip_signs(codes.data<uint8_t>() + row * depth, depth, bytes);
  }
}

void TiledWeights::dequantize_row(const Kernels& kernels, int64_t row, float* to) const {
  auto* own = reinterpret_cast<int8_t*>(thread_scratch(depth));
  read_row(row, own);
  for (int64_t k = 0; k < depth; k += block) {
    const float unit = scale_at(row, k);
    const auto zero = static_cast<float>(zero_point_at(row, k));
    kernels.dequantize(own + k, CodeType::kInt8, std::min(block, depth - k), {&unit, &zero, false},
                       to + k);
  }
}

}  // namespace samebits
