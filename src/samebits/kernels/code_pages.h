// Rounds heads of queries, keys and values to codes, and writes the last two to their pages.
#pragma once
#include "samebits/kernels/elementwise.h"

namespace samebits::SAMEBITS_ISA {

// Stores rne(x * factor), if that fits in 16 bits. Adding the constant leaves it in the low ones.
inline void store_words(int16_t* to, F32 x, F32 factor) {
  store(reinterpret_cast<uint16_t*>(to), bits_of(fma(x, factor, splat(0x1.8p23F))));
}

// What a head's size becomes. The size is its norm, or for int8 its largest magnitude.
struct HeadGrid {
  float top;
  bool is_int8;
};

// Writes the codes of at most 16 heads, each padded with zeros to whole vectors. Returns their
// scales, which are NaN for those that are not finite.
template <typename HeadAt>
F32 round_heads(HeadAt head_at, int64_t count, int64_t size, HeadGrid grid, int16_t* codes) {
  const auto heads_from = [&](int64_t first) { return on_parts(head_at, rows_from(first, count)); };
  const auto read = [](const auto& heads, auto at) {
    return on_parts([=](const float* head) { return at.read(head); }, heads);
  };
  F32 lanes[kLanes];
  for (int64_t i = 0; i < kLanes; i += kBundleVectors) {
    auto own = bundle_of([](auto) { return splat(0.0F); });
    const auto heads = heads_from(i);
    for_each_vector_from(0, i < count ? size : 0, [&](auto at) {
      const auto x = read(heads, at);
      own = grid.is_int8 ? on_parts(maximum, abs(x), own) : fma(x, x, own);
    });
    unrolled<kBundleVectors>([&]<int Part>(Count<Part>) { lanes[i + Part] = own.parts[Part]; });
  }
  const F32 sizes = grid.is_int8
                        ? reduce_each(lanes, [](F32 a, F32 b) { return maximum(a, b); }) +
                              splat(kSmallestHeadSize)
                        : sqrt(add_each(lanes) + splat(kSmallestHeadSize * kSmallestHeadSize));
  alignas(64) float factors[kLanes];
  store(factors, splat(grid.top) / sizes);
  const int64_t width = vectors_for(size) * kLanes;
  for (int64_t i = 0; i < count; i += kBundleVectors) {
    const auto rows = rows_from(i, count);
    const auto heads = heads_from(i);
    const auto own = on_parts([&](int64_t row) { return splat(factors[row]); }, rows);
    for_each_vector_from(0, size, [&](auto at) {
      for_parts([&](int64_t row, F32 x,
                    F32 factor) { store_words(codes + row * width + at.at, x, factor); },
                rows, read(heads, at), own);
    });
  }
  return sizes * splat(1 / grid.top) + nan_unless_finite(sizes);
}

// The codes of a block, as a matrix of [pairs][columns][2].
template <typename Code>
Code* codes_of(uint8_t* block) {
  return reinterpret_cast<Code*>(block + kPageScaleBytes);
}

// Two codes that are moved as one.
struct WordPair {
  int16_t codes[2];
};

// At most 16 tokens, from number `token` of their page on.
struct RoundedTokens {
  const int16_t* keys;
  const int16_t* values;
  int64_t key_width;
  int64_t value_width;
  int64_t token;
  int64_t count;
};

template <typename Code>
void scatter_tokens(const RoundedTokens rounded, uint8_t* key_block, uint8_t* value_block) {
  for (int64_t i = 0; i < rounded.count; ++i) {
    const int64_t token = rounded.token + i;
    Code* keys = codes_of<Code>(key_block) + 2 * token;
    Code* values = codes_of<Code>(value_block) + token / 2 * 2 * rounded.value_width + token % 2;
    for (int64_t k = 0; k < rounded.key_width; k += 2) {
      keys[k * kPageTokens] = static_cast<Code>(rounded.keys[i * rounded.key_width + k]);
      keys[k * kPageTokens + 1] = static_cast<Code>(rounded.keys[i * rounded.key_width + k + 1]);
    }
    for (int64_t k = 0; k < rounded.value_width; ++k) {
      values[2 * k] = static_cast<Code>(rounded.values[i * rounded.value_width + k]);
    }
  }
}

// For int16, from the start of a panel on. The panel's later tokens get any codes.
inline void write_panel(const RoundedTokens rounded, uint8_t* key_block, uint8_t* value_block) {
  constexpr int64_t kBlock = 8;
  const int64_t pairs = rounded.key_width / 2;
  for (int64_t i = 0; i < rounded.count; i += kBlock) {
    for (int64_t pair = 0; pair < pairs; pair += kBlock) {
      transpose_8x8(reinterpret_cast<const WordPair*>(rounded.keys) + i * pairs + pair, pairs,
                    codes_of<WordPair>(key_block) + pair * kPageTokens + rounded.token + i,
                    kPageTokens);
    }
  }
  const int64_t width = rounded.value_width;
  for (int64_t i = 0; i < rounded.count; i += 2) {
    const auto* two = reinterpret_cast<const uint16_t*>(rounded.values) + i * width;
    WordPair* to = codes_of<WordPair>(value_block) + (rounded.token + i) / 2 * width;
    for (int64_t k = 0; k < width; k += kLanes) {
      const I32 both = load(two + k) | shift_left<16>(load(two + width + k));
      __builtin_memcpy(to + k, &both, sizeof(both));
    }
  }
}

[[gnu::flatten]] inline void write_pages(const PageWrite& job) {
  const CodePages& cache = job.cache;
  const int64_t key_width = vectors_for(cache.key_size) * kLanes;
  const int64_t value_width = vectors_for(cache.value_size) * kLanes;
  int16_t* const values = job.scratch + kLanes * key_width;
  for (int64_t done = 0; done < job.count;) {
    const int64_t token = (job.first + done) % kPageTokens;
    const int64_t count = smaller(kLanes - token % kLanes, job.count - done);
    const auto round = [&](StridedRows heads, int64_t size, float top, int16_t* codes) {
      return round_heads([=](int64_t i) { return heads.data + (done + i) * heads.stride; }, count,
                         size, {cache.is_int8 ? INT8_MAX : top, cache.is_int8}, codes);
    };
    const F32 key_scales = round(job.key, cache.key_size, kKeyNorm, job.scratch);
    const F32 value_scales = round(job.value, cache.value_size, kValueNorm, values);
    uint8_t* page = cache.pages[(job.first + done) / kPageTokens];
    uint8_t* key_block = page + cache.keys_at;
    uint8_t* value_block = page + cache.values_at;
    const auto write_scales = [&](auto at) {
      const auto present = [&](F32 x) {
        return select(load(kLaneNumbers) < splat(static_cast<float>(count)), x, splat(0.0F));
      };
      // A hidden token's weight must stay 0, so only its key may be NaN.
      at.write(reinterpret_cast<float*>(key_block),
               present(key_scales + nan_unless_finite(value_scales)));
      at.write(reinterpret_cast<float*>(value_block), present(nan_to_zero(value_scales)));
    };
    const bool starts_panel = token % kLanes == 0;
    starts_panel ? write_scales(WholeVector{token}) : write_scales(PartVector{token, count});
    const RoundedTokens rounded{job.scratch, values, key_width, value_width, token, count};
    if (cache.is_int8) {
      scatter_tokens<int8_t>(rounded, key_block, value_block);
    } else if (starts_panel) {
      write_panel(rounded, key_block, value_block);
    } else {
      scatter_tokens<int16_t>(rounded, key_block, value_block);
    }
    done += count;
  }
}

}  // namespace samebits::SAMEBITS_ISA
