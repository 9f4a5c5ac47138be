// Causal attention to a cache in pages, with the bytes of attention.h: each sum is the same chain,
// carried from page to page. Int8 codes become the floats that they stand for as they are read.
#pragma once
#include "samebits/kernels/attention.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kPagePanels = kPageTokens / kLanes;

// A block of a page, as a matrix. Pages lie anywhere, so each read fetches its place in `next`.
struct FloatBlock {
  F32 read(int64_t k, int64_t column) const {
    __builtin_prefetch(next + (k * stride + column) * sizeof(float), 0, 2);
    return load(reinterpret_cast<const float*>(data) + k * stride + column);
  }

  const uint8_t* data;
  const uint8_t* next;
  int64_t stride;
};

template <bool TokensAreColumns>
struct CodeBlockOfPage {
  F32 read(int64_t k, int64_t column) const {
    const auto* scales = reinterpret_cast<const float*>(data);
    const int64_t at = kPageScaleBytes + k * stride + column;
    if (column % kPageTokens == 0) {
      __builtin_prefetch(next + at, 0, 2);
    }
    return to_float(load(reinterpret_cast<const int8_t*>(data) + at)) *
           (TokensAreColumns ? load(scales + column) : splat(scales[k]));
  }

  const uint8_t* data;
  const uint8_t* next;
  int64_t stride;
};

// sums[rows][panels x 16] = input x block, added to what they hold if it `continues`.
struct PageProduct {
  StridedRows input;
  int64_t rows;
  int64_t depth;
  int64_t panels;
  float* sums;
  int64_t sums_stride;
  bool continues;
  int64_t skipped = 0;  // of the block's first rows
};

template <int Rows, int Panels, typename Block>
[[gnu::noinline, gnu::flatten]] void page_tile(const PageProduct& product, const Block block,
                                               int64_t row, int64_t panel) {
  const int64_t stride = product.input.stride;
  const float* input = product.input.data + row * stride;
  const auto sums_at = [&](int i) {
    return product.sums + (row + i / Panels) * product.sums_stride + (panel + i % Panels) * kLanes;
  };
  F32 tile[Rows * Panels];
  unrolled<Rows * Panels>(
      [&]<int I>(Count<I>) { tile[I] = product.continues ? load(sums_at(I)) : splat(0.0F); });
  for (int64_t k = product.skipped, depth = product.depth; k < depth; ++k) {
    F32 weights[Panels];
    unrolled<Panels>([&]<int I>(Count<I>) { weights[I] = block.read(k, (panel + I) * kLanes); });
    unrolled<Rows * Panels>([&]<int I>(Count<I>) {
      tile[I] = fma(splat(input[I / Panels * stride + k]), weights[I % Panels], tile[I]);
    });
  }
  unrolled<Rows * Panels>([&]<int I>(Count<I>) { store(sums_at(I), tile[I]); });
}

template <typename Block>
void multiply_block(const PageProduct& product, const Block& block) {
  for (int64_t row = 0; row < product.rows; row += kFloatTileRows) {
    with_count<kFloatTileRows>(product.rows - row, [&]<int Rows>(Count<Rows>) {
      // A single row needs several chains to fill the time that each addition takes.
      constexpr int kWidth = Rows == 1 ? kPagePanels : kFloatTilePanels;
      int64_t panel = 0;
      for (; panel + kWidth <= product.panels; panel += kWidth) {
        page_tile<Rows, kWidth>(product, block, row, panel);
      }
      for (; panel < product.panels; ++panel) {
        page_tile<Rows, 1>(product, block, row, panel);
      }
    });
  }
}

// More rows than one tile has repay widening the codes once.
template <bool TokensAreColumns>
void multiply_page(const PagedHead& head, const PageProduct& product, FloatBlock block) {
  if (head.is_int8) {
    for (int64_t at = 0; at < kPageScaleBytes; at += kPageTokens) {
      __builtin_prefetch(block.next + at, 0, 2);
    }
    const CodeBlockOfPage<TokensAreColumns> codes{block.data, block.next, block.stride};
    if (product.rows <= kFloatTileRows) {
      return multiply_block(product, codes);
    }
    for (int64_t k = 0; k < product.depth; ++k) {
      for (int64_t column = 0; column < product.panels * kLanes; column += kLanes) {
        store(head.widened + k * block.stride + column, codes.read(k, column));
      }
    }
    block.next = block.data = reinterpret_cast<const uint8_t*>(head.widened);
  }
  multiply_block(product, block);
}

inline int64_t first_seen(const PagedHead& head, int64_t query) {
  return larger(head.visible[query] - head.window, int64_t{0});
}

inline void score_pages(const PagedHead& head, int64_t keys) {
  for (int64_t page = first_seen(head, 0) / kPageTokens, first = page * kPageTokens; first < keys;
       ++page, first += kPageTokens) {
    const bool is_last = first + kPageTokens >= keys;
    const uint8_t* next =
        is_last ? head.pages[0] + head.values_at : head.pages[page + 1] + head.keys_at;
    multiply_page<true>(
        head,
        {head.query, head.queries, head.key_size, vectors_for(smaller(kPageTokens, keys - first)),
         head.scores + first, head.scores_stride, false},
        {head.pages[page] + head.keys_at, next, kPageTokens});
  }
}

// Turns the first `visible` scores into weights, and the others into zeros. Returns their sum.
[[gnu::flatten]] inline float weigh_scores(float* scores, int64_t visible, int64_t keys,
                                           float scale) {
  F32 largest = splat(-kInfinity);
  const int64_t whole_keys = visible / kLanes * kLanes;
  for_each_bundle(0, whole_keys, [&](auto at) {
    const auto scaled = whole(at).read(scores + at.at) * splat(scale);
    whole(at).write(scores + at.at, scaled);
    for_each_part(scaled, [&](F32 part) { largest = max(part, largest); });
  });
  const int64_t padded = vectors_for(visible) * kLanes;
  if (float* last = scores + whole_keys; whole_keys < visible) {
    store(last, load(last) * splat(scale));
    store(last, load_first(last, visible - whole_keys, -kInfinity));
    largest = max(load(last), largest);
  }
  for (int64_t at = padded; at < keys; at += kLanes) {
    store(scores + at, splat(0.0F));
  }
  return exponentiate(scores, padded, reduce_max(largest), scores);
}

inline void sum_values(const PagedHead& head, int64_t query, int64_t queries) {
  const int64_t keys = head.visible[query + queries - 1];
  const int64_t panels = vectors_for(head.value_size);
  const int64_t start = first_seen(head, query);
  for (int64_t page = start / kPageTokens, first = page * kPageTokens; first < keys;
       ++page, first += kPageTokens) {
    const uint8_t* next = first + kPageTokens >= keys ? head.pages[0] + head.next_at
                                                      : head.pages[page + 1] + head.values_at;
    multiply_page<false>(head,
                         {{head.scores + query * head.scores_stride + first, head.scores_stride},
                          queries,
                          smaller(kPageTokens, keys - first),
                          panels,
                          head.context + query * panels * kLanes,
                          panels * kLanes,
                          first > start,
                          larger(start - first, int64_t{0})},
                         {head.pages[page] + head.values_at, next, panels * kLanes});
  }
}

inline void paged_attention(const PagedHead& head) {
  const int64_t keys = head.visible[head.queries - 1];
  score_pages(head, keys);
  float totals[kPagedQueries];
  for (int64_t query = 0; query < head.queries; ++query) {
    // The sum of a vector's lanes is the same wherever the row starts in them.
    const int64_t first = first_seen(head, query);
    float* scores = head.scores + query * head.scores_stride;
    for (int64_t key = first_seen(head, 0); key < first; ++key) {
      scores[key] = 0;
    }
    cap_scores(head.inner_scale, head.visible[query] - first, scores + first);
    totals[query] =
        weigh_scores(scores + first, head.visible[query] - first, keys - first, head.scale);
  }
  sum_values(head, 0, head.queries);
  for (int64_t query = 0; query < head.queries; ++query) {
    const float* context = head.context + query * vectors_for(head.value_size) * kLanes;
    // 0 x NaN is NaN, so a row that came out non-finite is summed again without the unseen tokens.
    if (!write_context(head, context, totals[query], head.outputs[query])) {
      sum_values(head, query, 1);
      write_context(head, context, totals[query], head.outputs[query]);
    }
  }
}

}  // namespace samebits::SAMEBITS_ISA
