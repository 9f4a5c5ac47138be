// The counter-based generator of stochastic rounding. Kernels::dither draws from it.
#pragma once
#include <span>

#include "samebits/kernels/kernels.h"

namespace samebits {

// The finaliser of MurmurHash3.
constexpr uint32_t mix_bits(uint32_t x) {
  x = (x ^ (x >> 16)) * kFirstMixer;
  x = (x ^ (x >> 13)) * kSecondMixer;
  return x ^ (x >> 16);
}

// Makes a key of the caller's words. The same words give independent noise for each `stream`.
constexpr NoiseKey noise_key(std::span<const int32_t> words, uint32_t stream) {
  NoiseKey key{2 * stream + 1, 2 * stream + 2};
  for (const int32_t word : words) {
    key.counter = mix_bits(mix_bits(key.counter) + static_cast<uint32_t>(word));
    key.salt = mix_bits(mix_bits(key.salt) + static_cast<uint32_t>(word));
  }
  return key;
}

}  // namespace samebits
