// The group product for the weights that GGUF's blocks hold, where it differs: levels of
// 8 bits, scales in two levels, minimums, and a scale for each half of a group.
#pragma once
#include "samebits/kernels/matmul/group_product.h"

namespace samebits::SAMEBITS_ISA {

template <int Bits, bool HasLevels, GroupSum Sum>
struct StoredBlocks : StoredGroups<Bits, true, HasLevels> {
  using StoredGroups<Bits, true, HasLevels>::StoredGroups;
  static constexpr int64_t kTiles = Sum == GroupSum::kHalves ? 2 : 1;

  F32 scales(int64_t panel, int64_t group) const {
    return parameters(this->matrix.half_scales, this->matrix.multipliers, panel, group, 0);
  }
  F32 others(int64_t panel, int64_t group) const {
    const PackedMatrix& own = this->matrix;
    if constexpr (Sum == GroupSum::kWithMinimums) {
      return parameters(own.half_minimums, own.minimum_multipliers, panel, group, 0);
    } else if constexpr (Sum == GroupSum::kHalves) {
      return parameters(own.half_scales, own.multipliers, panel, group, 1);
    } else {
      return splat(float{kCodeOffset});
    }
  }

  F32 parameters(const uint16_t* halves, const int8_t* multipliers, int64_t panel, int64_t group,
                 int64_t half) const {
    const int64_t ahead = this->fetched(panel, group) * kTiles * kLanes + 2 * kScalesAhead;
    if (half == 0 && multipliers != nullptr) {
      __builtin_prefetch(multipliers + ahead);
      __builtin_prefetch(halves +
                         (ahead + 2 * kScalesAhead) / (kTiles * kBlockDepth / kGroupDepth));
    } else if (half == 0) {
      __builtin_prefetch(halves + ahead);
    }
    return load_multiplied(halves, multipliers, this->index(panel, group) * kTiles + half,
                           kGroupDepth / kTiles);
  }
};

template <int Bits, bool HasLevels, GroupSum Sum>
void block_product_of(const GroupProduct& product) {
  group_product_of<StoredBlocks<Bits, HasLevels, Sum>, HasLevels ? 8 : Bits, 1, Sum>(product);
}

inline void group_product(const GroupProduct& product) {
  const PackedMatrix& weights = product.weights;
  if (weights.half_minimums != nullptr) {
    return weights.bits == 4 ? block_product_of<4, false, GroupSum::kWithMinimums>(product)
                             : block_product_of<5, false, GroupSum::kWithMinimums>(product);
  }
  if (weights.multipliers != nullptr && weights.tile_size < kGroupDepth) {
    return block_product_of<6, false, GroupSum::kHalves>(product);
  }
  if (weights.levels != nullptr && weights.levels->bits == 8) {
    return block_product_of<4, true, GroupSum::kCentred>(product);
  }
  plain_group_product(product);
}

}  // namespace samebits::SAMEBITS_ISA
