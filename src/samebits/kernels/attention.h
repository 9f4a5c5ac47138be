// softmax(Q K' scale + mask) V for a run of queries, a few at a time, so that memory is linear in
// the number of keys. A hidden key's weight is exactly 0 and adds nothing to any sum, so leaving it
// out, as is done at both ends of a row, changes no bit.
#pragma once
#include "samebits/kernels/matmul/float_product.h"
#include "samebits/kernels/rows.h"

namespace samebits::SAMEBITS_ISA {

struct KeyRange {
  int64_t first;
  int64_t count;
};

inline const VisibleKeys& visible_to(const AttentionHead& head, int64_t query) {
  return head.visible[head.mask.stride == 0 ? 0 : query];
}

inline KeyRange keys_visible_to_any(const AttentionHead& head, int64_t query, int64_t queries) {
  int64_t first = INT64_MAX;
  int64_t end = 0;
  for (int64_t i = query; i < query + queries; ++i) {
    first = smaller(first, visible_to(head, i).first);
    end = larger(end, visible_to(head, i).end);
  }
  return {first, end - first};
}

inline void pack_keys(const AttentionHead& head, KeyRange keys) {
  constexpr int64_t kBlock = 8;
  for (int64_t key = 0; key < vectors_for(keys.count) * kLanes; key += kBlock) {
    float* to = head.key_panels + key / kLanes * kLanes * head.key_size + key % kLanes;
    const int64_t present = smaller(kBlock, keys.count - key);
    const float* from =
        head.key.data +
        (keys.first - head.first_key + smaller(key, keys.count - 1)) * head.key.stride;
    int64_t k = 0;
    for (; present == kBlock && k + kBlock <= head.key_size; k += kBlock) {
      transpose_8x8(from + k, head.key.stride, to + k * kLanes, kLanes);
    }
    for (; k < head.key_size; ++k) {
      __builtin_memset(to + k * kLanes, 0, kBlock * sizeof(float));
      for (int64_t i = 0; i < present; ++i) {
        to[k * kLanes + i] = from[i * head.key.stride + k];
      }
    }
  }
}

inline void pack_values(const AttentionHead& head, KeyRange keys) {
  for (int64_t key = 0; key < keys.count; ++key) {
    const float* from = head.value.data + (keys.first - head.first_key + key) * head.value.stride;
    for_each_vector(head.value_size, [&](auto at) {
      store(head.value_panels + at.at * keys.count + key * kLanes, at.read(from));
    });
  }
}

inline const float* mask_row(const AttentionHead& head, int64_t query, KeyRange keys) {
  return head.mask.data + query * head.mask.stride + keys.first;
}

// Soft-capping. It also covers the rest of the row's last vector.
[[gnu::flatten]] inline void cap_scores(float inner_scale, int64_t count, float* scores) {
  for (int64_t at = 0; inner_scale != 0 && at < count; at += kLanes) {
    store(scores + at, tanh(load(scores + at) * splat(inner_scale)));
  }
}

// Scales and masks a padded row of scores, and returns the largest.
[[gnu::flatten]] inline float mask_scores(const AttentionHead& head, int64_t query, KeyRange keys,
                                          float* scores) {
  const float* mask = mask_row(head, query, keys);
  const F32 hidden_below = splat(visible_to(head, query).hidden_below);
  const F32 scale = splat(head.scale);
  F32 largest = splat(-kInfinity);
  for_each_bundle(0, keys.count, [&](auto at) {
    const auto bias = at.read(mask, -kInfinity);
    const auto score = select(bias < hidden_below, splat(-kInfinity),
                              whole(at).read(scores + at.at) * scale + bias);
    whole(at).write(scores + at.at, score);
    for_each_part(score, [&](F32 part) { largest = max(part, largest); });
  });
  return reduce_max(largest);
}

// 0 x NaN is NaN, so a row that came out non-finite is summed again without its hidden keys.
inline void sum_visible_values(const AttentionHead& head, int64_t query, KeyRange keys,
                               FloatPanels values, const float* weights, float* context) {
  const float* mask = mask_row(head, query, keys);
  for_each_vector(head.value_size, [&](auto at) {
    F32 total = splat(0.0F);
    for (int64_t key = 0; key < keys.count; ++key) {
      if (!(mask[key] < visible_to(head, query).hidden_below)) {
        total = fma(splat(weights[key]),
                    load(values.data + at.at / kLanes * values.stride + key * kLanes), total);
      }
    }
    store(context + at.at, total);
  });
}

// Returns whether the row is finite.
template <typename Head>
bool write_context(const Head& head, const float* context, float total, float* output) {
  if (head.nan_rows_are_zero && __builtin_isnan(total) != 0) {
    __builtin_memset(output, 0, head.value_size * sizeof(float));
    return true;
  }
  const F32 inverse = splat(1 / total);
  F32 poison = splat(0.0F);
  for_each_vector(head.value_size, [&](auto at) {
    // Adding +0 settles the sign of a zero, which a hidden key could otherwise flip.
    const F32 weighted = load(context + at.at) + splat(0.0F);
    poison = poison + nan_unless_finite(weighted);
    at.write(output, weighted * inverse);
  });
  return reduce_add(poison) == 0;
}

// A head's rows lie too far apart for the hardware to foresee. The next head's follow them.
[[gnu::always_inline]] inline void fetch_next_head(StridedRows rows, int64_t row, int64_t size) {
  for (int64_t at = size; at < 2 * size; at += kLanes) {
    __builtin_prefetch(rows.data + row * rows.stride + at, 0, 2);
  }
}

inline void attend_tile(const AttentionHead& head, KeyRange packed, int64_t query,
                        int64_t queries) {
  const KeyRange needed = keys_visible_to_any(head, query, queries);
  const int64_t skipped = (needed.first - packed.first) / kLanes * kLanes;
  const KeyRange keys{packed.first + skipped, needed.first + needed.count - packed.first - skipped};
  const int64_t scores_stride = vectors_for(keys.count) * kLanes;
  const int64_t context_stride = vectors_for(head.value_size) * kLanes;

  multiply_panels(
      {head.query.data + query * head.query.stride, head.query.stride}, queries, head.key_size,
      {head.key_panels + skipped * head.key_size, head.key_size * kLanes, vectors_for(keys.count)},
      {head.scores, scores_stride});
  float largest[kQueryTile];
  for (int64_t i = 0; i < queries; ++i) {
    cap_scores(head.inner_scale, keys.count, head.scores + i * scores_stride);
    largest[i] = mask_scores(head, query + i, keys, head.scores + i * scores_stride);
  }
  float totals[kQueryTile];
  for (int64_t i = 0; i < queries; ++i) {
    fetch_next_head(head.query, query + i, head.key_size);
    fetch_next_head(head.key, query + i, head.key_size);
    fetch_next_head(head.value, query + i, head.value_size);
    fetch_next_head({head.output, head.output_stride}, query + i, head.value_size);
    float* scores = head.scores + i * scores_stride;
    totals[i] = exponentiate(scores, scores_stride, largest[i], scores);
  }
  const FloatPanels values{head.value_panels + skipped * kLanes, packed.count * kLanes,
                           vectors_for(head.value_size)};
  multiply_panels({head.scores, scores_stride}, queries, keys.count, values,
                  {head.context, context_stride});
  for (int64_t i = 0; i < queries; ++i) {
    float* context = head.context + i * context_stride;
    float* output = head.output + (query + i) * head.output_stride;
    if (!write_context(head, context, totals[i], output)) {
      sum_visible_values(head, query + i, keys, values, head.scores + i * scores_stride, context);
      write_context(head, context, totals[i], output);
    }
  }
}

inline void attention(const AttentionHead& head) {
  const KeyRange packed = keys_visible_to_any(head, 0, head.queries);
  pack_keys(head, packed);
  pack_values(head, packed);
  for (int64_t query = 0; query < head.queries; query += kQueryTile) {
    attend_tile(head, packed, query, smaller(kQueryTile, head.queries - query));
  }
}

}  // namespace samebits::SAMEBITS_ISA
