// The int8 product's own tile on operands that stay in the first-level cache, with no quantizing,
// no spilled pairs and no epilogue: the limit that a benchmark compares a whole product with.
#pragma once

#include "samebits/kernels/int8_product.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int64_t kPeakPanelBytes = 16384;

inline int64_t int8_peak(int64_t rounds) {
  constexpr int64_t kDepth = kPeakPanelBytes / kInt8TileWidth;
  alignas(64) uint8_t codes[kInt8TileRows * kDepth] = {};
  alignas(64) int8_t panels[kPeakPanelBytes] = {};
  alignas(64) int32_t sums[kInt8TileRows * kInt8TileWidth] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    int8_tile<kInt8TileRows, kInt8TilePanels>(
        {codes, kDepth, panels, kDepth / kQuad, panels, 0, sums, sums});
    asm volatile("" : : "r"(sums), "r"(codes), "r"(panels) : "memory");
  }
  return rounds * 2 * kInt8TileRows * kInt8TileWidth * kDepth;
}

}  // namespace samebits::SAMEBITS_ISA
