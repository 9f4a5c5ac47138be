#include "samebits/ops/attention/integer_attention.h"

#include <algorithm>
#include <array>
#include <vector>

#include "samebits/base/checked.h"

namespace samebits {

int64_t code_block_bytes(int64_t size, bool is_int8) {
  return checked_add(kPageScaleBytes,
                     checked_mul(round_up(size, kPanelColumns), kPageTokens * (is_int8 ? 1 : 2)));
}

void write_code_pages(const Kernels& kernels, const CodePages& cache, StridedRows key,
                      StridedRows value, int64_t first, int64_t count) {
  BlockLayout layout;
  const auto codes =
      layout.add<int16_t>(kPanelColumns * (round_up(cache.key_size, kPanelColumns) +
                                           round_up(cache.value_size, kPanelColumns)));
  kernels.write_pages({cache, key, value, first, count, codes.in(thread_scratch(layout.bytes()))});
}

void attend_to_codes(const Kernels& kernels, const AttentionInputs& inputs, const CodePages& cache,
                     int64_t count, FunctionRef<void(int64_t, std::span<IntegerQuery>)> describe) {
  std::array<IntegerQuery, kIntegerQueries> queries;
  for (int64_t done = 0; done < count; done += kIntegerQueries) {
    const int64_t own = std::min(kIntegerQueries, count - done);
    describe(done, std::span(queries).first(own));
    int64_t keys = 0;
    for (int64_t i = 0; i < own; ++i) {
      keys = std::max(keys, queries[i].visible.end);
    }
    // An odd number of lines keeps the rows out of each other's cache sets.
    const int64_t stride = (ceil_div(keys, 2 * kPanelColumns) | 1) * 2 * kPanelColumns;
    const int64_t rows = round_up(own, 2);
    BlockLayout layout;
    const auto codes = layout.add<int16_t>(rows * round_up(cache.key_size, kPanelColumns));
    const auto scales = layout.add<float>(2 * stride);
    const auto scores = layout.add<int32_t>(rows * stride);
    const auto weights = layout.add<int16_t>(rows * stride);
    const auto sums = layout.add<int32_t>(rows * round_up(cache.value_size, kPanelColumns));
    std::byte* scratch = thread_scratch(layout.bytes());
    kernels.integer_attention({cache, queries.data(), own, inputs.scale, inputs.inner_scale,
                               inputs.nan_rows_are_zero, stride, codes.in(scratch),
                               scales.in(scratch), scales.in(scratch) + stride, scores.in(scratch),
                               weights.in(scratch), sums.in(scratch)});
  }
}

void attend_in_integers(const Kernels& kernels, const AttentionInputs& inputs,
                        const AttentionHead& head) {
  const int64_t step = head.mask.stride == 0 ? 0 : 1;
  const std::span rows(head.visible, step == 0 ? 1 : head.queries);
  const int64_t first = std::ranges::min(rows, {}, &VisibleKeys::first).first;
  const int64_t keys = std::ranges::max(rows, {}, &VisibleKeys::end).end - first;

  const bool is_int8 = inputs.code_bits == 8;
  const int64_t key_bytes = code_block_bytes(head.key_size, is_int8);
  const int64_t page_bytes = key_bytes + code_block_bytes(head.value_size, is_int8);
  thread_local ReusedBuffer buffer;
  thread_local std::vector<uint8_t*> pages;
  pages.resize(ceil_div(keys, kPageTokens));
  auto* page =
      reinterpret_cast<uint8_t*>(buffer.reserve(checked_mul(std::ssize(pages), page_bytes)));
  for (uint8_t*& own : pages) {
    own = page;
    page += page_bytes;
  }
  const CodePages cache{pages.data(), 0, key_bytes, is_int8, head.key_size, head.value_size};
  const auto from_first = [&](StridedRows all) {
    return StridedRows{all.data + (first - head.first_key) * all.stride, all.stride};
  };
  write_code_pages(kernels, cache, from_first(head.key), from_first(head.value), 0, keys);
  attend_to_codes(
      kernels, inputs, cache, head.queries, [&](int64_t row, std::span<IntegerQuery> queries) {
        for (IntegerQuery& query : queries) {
          const VisibleKeys& visible = rows[row * step];
          const int64_t key = first - head.first_key + std::min(row, keys - 1);
          query.query = head.query.data + row * head.query.stride;
          query.mask =
              visible.adds_nothing ? nullptr : head.mask.data + row * head.mask.stride + first;
          query.visible.first = visible.first - first;
          query.visible.end = visible.end - first;
          query.visible.hidden_below = visible.hidden_below;
          query.output = head.output + row * head.output_stride;
          query.next_key = head.key.data + key * head.key.stride + head.key_size;
          query.next_value = head.value.data + key * head.value.stride + head.value_size;
          ++row;
        }
      });
}

}  // namespace samebits
