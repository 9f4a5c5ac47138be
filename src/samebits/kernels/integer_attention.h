// Attention whose two products are exact sums of integers, so that only the softmax between them
// has an order. docs/numerics.md defines it. Rows go through each step 16 at a time, which lets
// them share their reductions and divisions.
#pragma once
#include "samebits/kernels/code_pages.h"
#include "samebits/kernels/matmul/word_product.h"

namespace samebits::SAMEBITS_ISA {

// The keys that any query of a job sees, from the start of a vector on.
struct SeenKeys {
  explicit SeenKeys(const IntegerHead& head) {
    for (int64_t i = 0; i < head.count; ++i) {
      first = smaller(first, head.queries[i].visible.first / kLanes * kLanes);
      end = larger(end, head.queries[i].visible.end);
    }
  }

  // Calls body(page, the next one, its first seen key, how many it has).
  template <typename Body>
  void for_each_page(const CodePages& cache, Body body) const {
    for (int64_t key = first; key < end;) {
      const int64_t page = key / kPageTokens;
      const int64_t next = smaller((page + 1) * kPageTokens, end);
      body(cache.pages[page], next < end ? cache.pages[page + 1] : nullptr, key, next - key);
      key = next;
    }
  }

  int64_t first = INT64_MAX;
  int64_t end = 0;
};

inline int64_t distance(const uint8_t* from, const uint8_t* to) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from));
}

template <typename Code>
void multiply_by_keys(const IntegerHead& head, SeenKeys seen) {
  const CodePages& cache = head.cache;
  seen.for_each_page(cache, [&](uint8_t* page, uint8_t* next, int64_t key, int64_t count) {
    const int64_t token = key % kPageTokens;
    for (int64_t at = 0; at < count; at += kLanes) {
      store(head.key_scales + key + at,
            load(reinterpret_cast<float*>(page + cache.keys_at) + token + at));
      store(head.value_scales + key + at,
            load(reinterpret_cast<float*>(page + cache.values_at) + token + at));
    }
    const uint8_t* then = next != nullptr ? next + cache.keys_at
                                          : cache.pages[seen.first / kPageTokens] + cache.values_at;
    multiply_words({head.query_codes, vectors_for(cache.key_size) * kLanes, head.count,
                    (cache.key_size + 1) / 2, vectors_for(count), 2 * kPageTokens,
                    head.scores + key, head.stride, false, distance(page + cache.keys_at, then)},
                   codes_of<Code>(page + cache.keys_at) + 2 * token);
  });
}

template <typename Code>
void multiply_by_values(const IntegerHead& head, SeenKeys seen) {
  const CodePages& cache = head.cache;
  const int64_t width = vectors_for(cache.value_size) * kLanes;
  seen.for_each_page(cache, [&](uint8_t* page, uint8_t* next, int64_t key, int64_t count) {
    multiply_words(
        {head.weights + key, head.stride, head.count, (count + 1) / 2, width / kLanes, 2 * width,
         head.sums, width, key > seen.first, next != nullptr ? distance(page, next) : 0},
        codes_of<Code>(page + cache.values_at) + key % kPageTokens * width);
  });
}

// Some queries that go through the softmax side by side. Their rows of `scores` hold sums, then the
// bits of scores, and then those of weights.
class QueryBundle {
 public:
  QueryBundle(const IntegerHead& head, SeenKeys seen, int64_t first)
      : head_(head),
        seen_(seen),
        rows_(rows_from(first, head.count)),
        scores_(on_parts([&](int64_t row) { return head.scores + row * head.stride; }, rows_)) {}

  // Returns each lane's largest score.
  Bundle<F32> scale_scores(const float* query_scales) const {
    const bool is_capped = head_.inner_scale != 0;
    const auto factors =
        splat_each(query_scales) * splat(is_capped ? head_.inner_scale : head_.scale);
    int64_t plain_first = 0;
    int64_t plain_end = is_capped ? 0 : INT64_MAX;
    for_parts(
        [&](int64_t row) {
          const IntegerQuery& query = head_.queries[row];
          plain_first = larger(plain_first, query.visible.first);
          plain_end = query.mask != nullptr ? 0 : smaller(plain_end, query.visible.end);
        },
        rows_);
    auto largest = bundle_of([](auto) { return splat(-kInfinity); });
    const float* key_scales = head_.key_scales;
    for (int64_t at = seen_.first; at < seen_.end; at += kLanes) {
      auto scores = to_float(read(at)) * load(key_scales + at) * factors;
      if (at < plain_first || at + kLanes > plain_end) {
        scores = on_parts([&](int64_t row, F32 x) { return masked(head_.queries[row], at, x); },
                          rows_, scores);
      }
      largest = max(scores, largest);
      write(at, scores);
    }
    return largest;
  }

  struct Weights {
    Bundle<F32> totals;  // of the powers
    Bundle<F32> masses;
    Bundle<F32> peaks;
  };

  Weights weigh(const float* largest_scores) const {
    const auto largest = splat_each(largest_scores);
    const auto zeros = bundle_of([](auto) { return splat(0.0F); });
    Weights sums{zeros, zeros, zeros};
    const float* value_scales = head_.value_scales;
    for (int64_t at = seen_.first; at < seen_.end; at += kLanes) {
      const auto powers = coarse_exp(on_parts(from_bits, read(at)) - largest);
      const auto weights = powers * load(value_scales + at);
      sums = {sums.totals + powers, sums.masses + weights, max(weights, sums.peaks)};
      write(at, weights);
    }
    return sums;
  }

  void round_weights(const float* inverse_steps) const {
    const auto factors = splat_each(inverse_steps);
    const auto codes =
        on_parts([&](int64_t row) { return head_.weights + row * head_.stride; }, rows_);
    for (int64_t at = seen_.first; at < seen_.end; at += kLanes) {
      for_parts([=](int16_t* to, I32 x, F32 factor) { store_words(to + at, from_bits(x), factor); },
                codes, read(at), factors);
    }
  }

  // A head's rows lie too far apart for the hardware to foresee. The next head's follow them.
  [[gnu::always_inline]] void fetch(const float* IntegerQuery::*rows, int64_t first,
                                    int64_t end) const {
#pragma GCC unroll 4
    for (const int64_t row : rows_.parts) {
      for (int64_t at = first; at < end; at += kLanes) {
        __builtin_prefetch(head_.queries[row].*rows + at, 0, 2);
      }
    }
  }

 private:
  Bundle<F32> splat_each(const float* of_rows) const {
    return on_parts([=](int64_t row) { return splat(of_rows[row]); }, rows_);
  }
  Bundle<I32> read(int64_t at) const {
    return on_parts([=](const int32_t* row) { return load(row + at); }, scores_);
  }
  void write(int64_t at, const Bundle<F32>& x) const {
    for_parts([=](int32_t* row, F32 own) { store(row + at, bits_of(own)); }, scores_, x);
  }

  F32 masked(const IntegerQuery& query, int64_t at, F32 score) const {
    const F32 hidden = splat(-kInfinity);
    const VisibleKeys& visible = query.visible;
    if (head_.inner_scale != 0) {
      score = tanh(score) * splat(head_.scale);
    }
    if (query.mask != nullptr && at < visible.end) {
      const F32 bias = load_first(query.mask + at, smaller(kLanes, visible.end - at), 0);
      score = select(bias < splat(visible.hidden_below), hidden, score + bias);
    }
    const F32 lanes = load(kLaneNumbers);
    score = select(lanes < splat(static_cast<float>(visible.first - at)), hidden, score);
    return select(lanes < splat(static_cast<float>(visible.end - at)), score, hidden);
  }

  const IntegerHead& head_;
  SeenKeys seen_;
  Bundle<int64_t> rows_;
  Bundle<int32_t*> scores_;
};

// Turns the sums of at most 16 queries, from `first` on, into codes of weights. `factors` has the
// queries' scales, and gets what their sums of values are to be multiplied by.
inline void weigh_keys(const IntegerHead& head, SeenKeys seen, int64_t first, float* factors) {
  const auto for_each_bundle_of_queries = [&](auto body) {
    for (int64_t i = 0; i < smaller(kLanes, head.count - first); i += kBundleVectors) {
      body(QueryBundle(head, seen, first + i), i);
    }
  };
  const auto keep = [](const Bundle<F32>& x, F32* lanes) {
    unrolled<kBundleVectors>([&]<int Part>(Count<Part>) { lanes[Part] = x.parts[Part]; });
  };
  const auto larger_of = [](F32 a, F32 b) { return max(a, b); };
  F32 peaks[kLanes];
  F32 totals[kLanes];
  F32 masses[kLanes];
  for (int64_t i = head.count - first; i < kLanes; ++i) {
    peaks[i] = totals[i] = masses[i] = splat(1.0F);
  }
  const int64_t key_size = head.cache.key_size;
  for_each_bundle_of_queries([&](const QueryBundle& queries, int64_t i) {
    queries.fetch(&IntegerQuery::next_key, 0, key_size);
    keep(queries.scale_scores(factors), peaks + i);
  });
  store(factors + first, reduce_each(peaks, larger_of));
  for_each_bundle_of_queries([&](const QueryBundle& queries, int64_t i) {
    queries.fetch(&IntegerQuery::next_value, 0, head.cache.value_size);
    queries.fetch(&IntegerQuery::query, key_size, 2 * key_size);
    const QueryBundle::Weights sums = queries.weigh(factors);
    keep(sums.totals, totals + i);
    keep(sums.masses, masses + i);
    keep(sums.peaks, peaks + i);
  });
  const F32 steps = max(reduce_each(peaks, larger_of) * splat(1.0F / INT16_MAX),
                        add_each(masses) * splat(1 / kWeightsSum));
  store(factors + first, splat(1.0F) / steps);
  for_each_bundle_of_queries(
      [&](const QueryBundle& queries, int64_t) { queries.round_weights(factors); });
  const F32 scales = steps / add_each(totals);
  store(factors + first, head.nan_rows_are_zero ? nan_to_zero(scales) : scales);
}

[[gnu::flatten]] inline void integer_attention(const IntegerHead& head) {
  const CodePages& cache = head.cache;
  const SeenKeys seen(head);
  alignas(64) float factors[kIntegerQueries];
  for (int64_t first = 0; first < head.count; first += kLanes) {
    store(factors + first,
          round_heads([&](int64_t i) { return head.queries[first + i].query; },
                      smaller(kLanes, head.count - first), cache.key_size, {kKeyNorm, false},
                      head.query_codes + first * vectors_for(cache.key_size) * kLanes));
  }
  cache.is_int8 ? multiply_by_keys<int8_t>(head, seen) : multiply_by_keys<int16_t>(head, seen);
  for (int64_t first = 0; first < head.count; first += kLanes) {
    weigh_keys(head, seen, first, factors);
  }
  cache.is_int8 ? multiply_by_values<int8_t>(head, seen) : multiply_by_values<int16_t>(head, seen);
  const int64_t size = cache.value_size;
  for (int64_t i = 0; i < head.count; ++i) {
    const int32_t* sums = head.sums + i * vectors_for(size) * kLanes;
    float* output = head.queries[i].output;
    const F32 factor = splat(factors[i]);
    for_each_vector_from(0, size, [&](auto at) {
      __builtin_prefetch(output + size + at.at, 0, 2);
      // Adding +0 settles the sign of a zero in a row that was NaN.
      at.write(output, fma(to_float(load(sums + at.at)), factor, splat(0.0F)));
    });
  }
}

}  // namespace samebits::SAMEBITS_ISA
