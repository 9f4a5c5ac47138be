#include "samebits/ops/attention/paged_attention.h"

#include <cstring>

#include "samebits/base/checked.h"
#include "samebits/base/interrupt.h"
#include "samebits/ops/attention/integer_attention.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

int64_t block_bytes(const CacheLayer& layer, int64_t size) {
  if (layer.is_integer) {
    return code_block_bytes(size, layer.is_int8);
  }
  return layer.is_int8 ? checked_add(kPageScaleBytes, checked_mul(kPageTokens, size))
                       : checked_mul(kPageScaleBytes, size);
}

// Some queries of a segment that share a head of the cache. Query q is head q % group of the
// segment's token q / group.
struct QueryRun {
  const PagedSegment* segment;
  int64_t first_token;  // the segment's, in the operands
  int64_t head;
  int64_t first;
  int64_t count;
};

CodePages code_pages_of(const CacheLayer& layer, const QueryRun& run) {
  const int64_t keys_at = layer.offset + run.head * layer.head_bytes();
  return {run.segment->pages.data(),
          keys_at,
          keys_at + layer.key_bytes(),
          layer.is_int8,
          layer.key_size,
          layer.value_size};
}

// A query's row in the operands, and how many tokens there are up to its own.
std::pair<int64_t, int64_t> place_of(const AttentionInputs& inputs, const CacheLayer& layer,
                                     const QueryRun& run, int64_t index) {
  const auto [token, sibling] = std::div(run.first + index, inputs.group);
  return {((run.first_token + token) * layer.heads + run.head) * inputs.group + sibling,
          run.segment->past + token + 1};
}

// Writes one head of one token to a block, in which its elements lie `step` apart from `at` on.
void write_token(const Kernels& kernels, std::span<const float> x, bool is_int8, uint8_t* block,
                 int64_t token, int64_t at, int64_t step) {
  if (!is_int8) {
    for (int64_t k = 0; k < std::ssize(x); ++k) {
      reinterpret_cast<float*>(block)[at + k * step] = x[k];
    }
    return;
  }
  auto* codes = reinterpret_cast<uint8_t*>(thread_scratch(std::ssize(x)));
  reinterpret_cast<float*>(block)[token] =
      kernels.quantize_row(x.data(), std::ssize(x), RowScaling::kSymmetric, codes).scale;
  for (int64_t k = 0; k < std::ssize(x); ++k) {
    block[kPageScaleBytes + at + k * step] = codes[k] ^ kCodeOffset;
  }
}

void write_head(const Kernels& kernels, const AttentionInputs& inputs, const CacheLayer& layer,
                const QueryRun& run) {
  if (layer.is_integer) {
    const auto rows_of = [&](const Tensor& x) {
      const int64_t size = x.shape().back();
      return StridedRows{x.data<float>() + (run.first_token * layer.heads + run.head) * size,
                         layer.heads * size};
    };
    write_code_pages(kernels, code_pages_of(layer, run), rows_of(inputs.key), rows_of(inputs.value),
                     run.segment->past, run.segment->count);
    return;
  }
  const int64_t padded = round_up(layer.value_size, kPanelColumns);
  for (int64_t index = 0; index < run.segment->count; ++index) {
    const int64_t row = (run.first_token + index) * layer.heads + run.head;
    const auto [page, token] = std::div(run.segment->past + index, kPageTokens);
    uint8_t* keys = run.segment->pages[page] + layer.offset + run.head * layer.head_bytes();
    const auto row_of = [row](const Tensor& x) {
      return std::span(x.data<float>() + row * x.shape().back(), x.shape().back());
    };
    write_token(kernels, row_of(inputs.key), layer.is_int8, keys, token, token, kPageTokens);
    write_token(kernels, row_of(inputs.value), layer.is_int8, keys + layer.key_bytes(), token,
                token * padded, 1);
  }
}

void attend_to_head(const Kernels& kernels, const AttentionInputs& inputs, const CacheLayer& layer,
                    const QueryRun& run, Tensor& output) {
  if (layer.is_integer) {
    attend_to_codes(kernels, inputs, code_pages_of(layer, run), run.count,
                    [&](int64_t index, std::span<IntegerQuery> queries) {
                      for (IntegerQuery& query : queries) {
                        const auto [row, tokens] = place_of(inputs, layer, run, index++);
                        const float* own = inputs.query.data<float>() + row * layer.key_size;
                        query = {own,
                                 nullptr,
                                 {std::max<int64_t>(tokens - layer.window, 0), tokens, 0, true},
                                 output.data<float>() + row * layer.value_size,
                                 own,
                                 own};
                      }
                    });
    return;
  }
  const int64_t keys = run.segment->past + (run.first + run.count - 1) / inputs.group + 1;
  // The odd panel keeps the rows out of each other's cache sets.
  const int64_t scores_stride = round_up(keys, kPageTokens) + kPanelColumns;
  const int64_t padded = round_up(layer.value_size, kPanelColumns);
  BlockLayout layout;
  const auto queries = layout.add<float>(run.count * layer.key_size);
  const auto scores = layout.add<float>(run.count * scores_stride);
  const auto context = layout.add<float>(run.count * padded);
  const auto widened = layout.add<float>(kPageTokens * std::max(padded, layer.key_size));
  std::byte* scratch = thread_scratch(layout.bytes());
  std::array<int64_t, kPagedQueries> visible{};
  std::array<float*, kPagedQueries> outputs{};
  for (int64_t index = 0; index < run.count; ++index) {
    const auto [row, tokens] = place_of(inputs, layer, run, index);
    std::copy_n(inputs.query.data<float>() + row * layer.key_size, layer.key_size,
                queries.in(scratch) + index * layer.key_size);
    visible[index] = tokens;
    outputs[index] = output.data<float>() + row * layer.value_size;
  }
  const int64_t keys_at = layer.offset + run.head * layer.head_bytes();
  kernels.paged_attention({.pages = run.segment->pages.data(),
                           .keys_at = keys_at,
                           .values_at = keys_at + layer.key_bytes(),
                           .next_at = keys_at + layer.head_bytes(),
                           .is_int8 = layer.is_int8,
                           .key_size = layer.key_size,
                           .value_size = layer.value_size,
                           .query = {queries.in(scratch), layer.key_size},
                           .visible = visible.data(),
                           .queries = run.count,
                           .scale = inputs.scale,
                           .nan_rows_are_zero = inputs.nan_rows_are_zero,
                           .outputs = outputs.data(),
                           .scores = scores.in(scratch),
                           .scores_stride = scores_stride,
                           .context = context.in(scratch),
                           .widened = widened.in(scratch),
                           .inner_scale = inputs.inner_scale,
                           .window = layer.window});
}

}  // namespace

int64_t CacheLayer::key_bytes() const { return block_bytes(*this, key_size); }

int64_t CacheLayer::head_bytes() const {
  return checked_add(key_bytes(), block_bytes(*this, round_up(value_size, kPanelColumns)));
}

int64_t CacheLayer::bytes() const { return checked_mul(heads, head_bytes()); }

void paged_attention(const Context& context, const AttentionInputs& inputs, const CacheLayer& layer,
                     std::span<const PagedSegment> segments, Tensor& output) {
  // A run that has all the queries of its head writes that head itself, which spares decoding a
  // barrier and reads the page while it is near.
  std::vector<QueryRun> runs;
  std::vector<QueryRun> written_first;
  const auto is_whole = [&](const QueryRun& run) {
    return run.count == run.segment->count * inputs.group;
  };
  int64_t first_token = 0;
  int64_t work = 0;
  const int64_t most = layer.is_integer ? kIntegerQueries : kPagedQueries;
  for (const PagedSegment& segment : segments) {
    const int64_t queries = segment.count * inputs.group;
    for (int64_t head = 0; head < layer.heads; ++head) {
      for (int64_t first = 0; first < queries; first += most) {
        runs.push_back({&segment, first_token, head, first, std::min(most, queries - first)});
      }
      if (!is_whole(runs.back())) {
        written_first.push_back(runs.back());
      }
    }
    first_token += segment.count;
    work += layer.heads * queries * std::min(segment.past + segment.count, layer.window) *
            layer.key_size;
  }
  if (first_token != output.shape()[1]) {
    throw ValueError("the model attends with ", output.shape()[1], " queries for ", first_token,
                     " tokens; it must have one for each");
  }
  for_each_index(
      context.pool, std::ssize(written_first), kPagedQueries * kPanelColumns * layer.key_size,
      [&](int64_t index) { write_head(context.kernels, inputs, layer, written_first[index]); });
  const auto attend = [&](int64_t index) {
    if (is_whole(runs[index])) {
      write_head(context.kernels, inputs, layer, runs[index]);
    }
    attend_to_head(context.kernels, inputs, layer, runs[index], output);
  };
  // Runs differ in length, so each is a task of its own, unless all are too little to share.
  constexpr int64_t kWorthSharing = 1 << 14;
  if (work >= kWorthSharing) {
    context.pool.run(std::ssize(runs), attend);
    return;
  }
  for (int64_t index = 0; index < std::ssize(runs); ++index) {
    attend(index);
  }
}

}  // namespace samebits
