#include "samebits/ops/matmul/int4_matrix.h"

#include <algorithm>
#include <cstring>

#include "samebits/base/checked.h"
#include "samebits/base/half.h"
#include "samebits/base/memory.h"
#include "samebits/ops/matmul/packing.h"

namespace samebits {

namespace {

constexpr int64_t kColumnWords = kInt4Group / 2 / kQuad;

Tensor zeroed_weights(DType dtype, const Shape& shape) {
  Tensor weights = weight_tensor(dtype, shape);
  std::memset(weights.data(), 0, weights.bytes());
  return weights;
}

}  // namespace

Int4Matrix::Int4Matrix(const Context& context, const TiledWeights& weights)
    : kernels_(&context.kernels), groups_(weights.depth / kInt4Group) {
  const int64_t panels = ceil_div(weights.rows(), kPanelColumns);
  const Shape by_group{panels, groups_, kPanelColumns};
  const auto* scales = weights.scale.data<float>();
  const bool are_halves = std::all_of(scales, scales + weights.scale.count(), [](float scale) {
    return float_from_half(half_from_float(scale)) == scale;
  });
  nibbles_ = zeroed_weights(DType::kInt32, {panels, groups_, kColumnWords, kPanelColumns});
  scales_ = zeroed_weights(are_halves ? DType::kFloat16 : DType::kFloat32, by_group);
  for (int64_t i = 0; i < std::max<int64_t>(weights.zero_point.count(), 1) && !zero_points_; ++i) {
    const int64_t blocks = weights.scale.shape()[1];
    if (weights.zero_point_at(i / blocks, i % blocks * weights.block) != 0) {
      zero_points_ = zeroed_weights(DType::kUInt8, by_group);
    }
  }
  context.pool.for_ranges(panels, weights.depth * kPanelColumns, [&](int64_t begin, int64_t end) {
    for (int64_t column = begin * kPanelColumns;
         column < std::min(end * kPanelColumns, weights.rows()); ++column) {
      pack_column(weights, column);
    }
  });
}

// Weight k of a group shares a byte with weight k + 16, and both are stored with kNibbleOffset
// added.
void Int4Matrix::pack_column(const TiledWeights& weights, int64_t column) {
  constexpr uint32_t kLowNibbles = 0x0F0F0F0F;
  constexpr uint32_t kSigns = 0x88888888;
  auto* codes = reinterpret_cast<int8_t*>(thread_scratch(weights.depth));
  weights.read_row(column, codes);
  const int64_t lane = column % kPanelColumns;
  for (int64_t group = 0; group < groups_; ++group) {
    const int64_t index = column / kPanelColumns * groups_ + group;
    std::array<uint32_t, 2 * kColumnWords> quads{};
    std::memcpy(quads.data(), codes + group * kInt4Group, kInt4Group);
    for (int64_t word = 0; word < kColumnWords; ++word) {
      nibbles_.data<uint32_t>()[(index * kColumnWords + word) * kPanelColumns + lane] =
          ((quads[word] & kLowNibbles) | (quads[word + kColumnWords] & kLowNibbles) << 4) ^ kSigns;
    }
    const int64_t at = index * kPanelColumns + lane;
    const float scale = weights.scale_at(column, group * kInt4Group);
    if (scales_.dtype() == DType::kFloat16) {
      scales_.data<uint16_t>()[at] = half_from_float(scale);
    } else {
      scales_.data<float>()[at] = scale;
    }
    if (zero_points_) {
      zero_points_.data<uint8_t>()[at] =
          static_cast<uint8_t>(weights.zero_point_at(column, group * kInt4Group) + kNibbleOffset);
    }
  }
}

void Int4Matrix::multiply(const GroupBlock& block, int64_t column, int64_t columns,
                          const Epilogue& output) const {
  const int64_t first = column * groups_;
  const bool are_halves = scales_.dtype() == DType::kFloat16;
  kernels_->int4_product({
      .codes = block.codes,
      .parameters = block.parameters,
      .rows = block.rows,
      .groups = groups_,
      .nibbles = nibbles_.data<int32_t>() + first * kColumnWords,
      .half_scales = are_halves ? scales_.data<uint16_t>() + first : nullptr,
      .scales = are_halves ? nullptr : scales_.data<float>() + first,
      .zero_points = zero_points_ ? zero_points_.data<uint8_t>() + first : nullptr,
      .columns = columns,
      .epilogue = output,
  });
}

}  // namespace samebits
