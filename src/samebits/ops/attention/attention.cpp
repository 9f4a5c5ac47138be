#include "samebits/ops/attention/attention.h"

#include <limits>

#include "samebits/base/checked.h"
#include "samebits/base/interrupt.h"
#include "samebits/ops/attention/integer_attention.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

constexpr int kRank = 4;
// Each run of queries packs the keys again, so runs are no shorter than this.
constexpr int64_t kFewestQueries = 4 * kQueryTile;
// Keeps a task short enough for Ctrl-C to wait for it.
constexpr int64_t kMostQueries = 1024;

VisibleKeys find_visible_keys(const float* mask, int64_t keys) {
  float largest = -std::numeric_limits<float>::infinity();
  for (int64_t key = 0; key < keys; ++key) {
    largest = mask[key] > largest ? mask[key] : largest;
  }
  // The largest is never hidden, so both loops stop.
  VisibleKeys visible{0, keys, largest - kHidingMargin, false};
  while (mask[visible.first] < visible.hidden_below) {
    ++visible.first;
  }
  while (mask[visible.end - 1] < visible.hidden_below) {
    --visible.end;
  }
  visible.adds_nothing =
      std::all_of(mask + visible.first, mask + visible.end, [](float x) { return x == 0; });
  return visible;
}

// The mask with a whole row for every key, and what each row lets through. Heads share this work.
class Mask {
 public:
  Mask(const Context& context, const Tensor& mask, int64_t keys) : keys_(keys) {
    const Shape rows = mask && mask.rank() > 0 ? mask.shape().slice(0, mask.rank() - 1) : Shape{};
    const bool whole = mask && mask.rank() > 0 && mask.shape().back() >= keys;
    width_ = whole ? mask.shape().back() : keys;
    row_strides_ = broadcast_strides(rows, kRank - 1);
    BlockLayout layout;
    const auto visible = layout.add<VisibleKeys>(rows.count());
    const auto widened = layout.add<float>(whole ? 0 : checked_mul(rows.count(), keys));
    thread_local Reentrant<ReusedBuffer> buffer;
    std::byte* block = buffer.get().reserve(layout.bytes());
    visible_ = visible.in(block);
    values_ = whole ? mask.data<float>() + width_ - keys : widened.in(block);
    for_each_index(context.pool, rows.count(), keys, [&](int64_t row) {
      if (!whole) {
        std::fill_n(widened.in(block) + row * keys, keys, mask ? mask.data<float>()[row] : 0.0F);
      }
      visible_[row] = find_visible_keys(values_ + row * width_, keys);
    });
  }

  int64_t keys() const { return keys_; }
  bool is_shared_by_heads() const { return row_strides_[1] == 0; }
  bool is_shared_by_queries() const { return row_strides_[2] == 0; }

  // Whether these queries of a sample see no key outside them.
  bool stays_within(int64_t sample, int64_t heads, TokenSpan span) const {
    const int64_t end = span.first + span.count;
    for (int64_t head = 0; head < (is_shared_by_heads() ? 1 : heads); ++head) {
      for (int64_t query = span.first; query < end; ++query) {
        const VisibleKeys& visible = visible_[row_of(sample, head, query)];
        if (visible.first < span.first || visible.end > end) {
          return false;
        }
      }
    }
    return true;
  }

  void attach(AttentionHead& job, int64_t sample, int64_t head, int64_t query) const {
    const int64_t row = row_of(sample, head, query);
    job.mask = {values_ + row * width_, row_strides_[2] * width_};
    job.visible = visible_ + row;
  }

 private:
  int64_t row_of(int64_t sample, int64_t head, int64_t query) const {
    return sample * row_strides_[0] + head * row_strides_[1] + query * row_strides_[2];
  }

  int64_t keys_;
  Shape row_strides_;
  int64_t width_;
  const float* values_;
  VisibleKeys* visible_;
};

StridedRows rows_of(const Tensor& tensor, int64_t sample, int64_t token, int64_t head) {
  const Shape strides = broadcast_strides(tensor.shape(), kRank);
  return {tensor.data<float>() + sample * strides[0] + token * strides[1] + head * strides[2],
          strides[1]};
}

void attach_scratch(AttentionHead& job, int64_t keys) {
  const int64_t padded_keys = round_up(keys, kPanelColumns);
  const int64_t padded_values = round_up(job.value_size, kPanelColumns);
  BlockLayout layout;
  const auto key_panels = layout.add<float>(padded_keys * job.key_size);
  const auto value_panels = layout.add<float>(keys * padded_values);
  const auto scores = layout.add<float>(kQueryTile * padded_keys);
  const auto context = layout.add<float>(kQueryTile * padded_values);
  std::byte* scratch = thread_scratch(layout.bytes());
  job.key_panels = key_panels.in(scratch);
  job.value_panels = value_panels.in(scratch);
  job.scores = scores.in(scratch);
  job.context = context.in(scratch);
}

// Where a sample's queries and keys are, and how many queries it has.
struct Sample {
  int64_t index;
  int64_t first_token;
  int64_t queries;
  int64_t skipped = 0;  // the tokens before those, which only the mask has
};

void attend(const Context& context, const AttentionInputs& inputs, const Mask& mask,
            std::span<const Sample> samples, Tensor& output) {
  const int64_t keys = mask.keys();
  const int64_t queries = std::ranges::max(samples, {}, &Sample::queries).queries;
  const int64_t heads = output.shape()[2];
  // For a single token, the heads that share keys go through the kernel as its queries.
  const bool has_one_row = mask.is_shared_by_heads() && mask.is_shared_by_queries();
  const int64_t together = queries == 1 && has_one_row ? inputs.group : 1;
  const int64_t jobs = std::ssize(samples) * heads / together;
  const int64_t wanted_runs =
      std::max(ceil_div(context.pool.threads(), jobs), ceil_div(queries, kMostQueries));
  const int64_t run_length =
      std::max(kFewestQueries, round_up(ceil_div(queries, wanted_runs), kQueryTile));
  const int64_t runs = ceil_div(queries, run_length);
  const int64_t run_cost = std::min(run_length, queries) * together * keys * output.shape()[3];
  context.pool.for_ranges(jobs * runs, run_cost, [&](int64_t begin, int64_t end) {
    AttentionHead job{};
    job.key_size = inputs.key.shape()[3];
    job.value_size = output.shape()[3];
    job.scale = inputs.scale;
    job.inner_scale = inputs.inner_scale;
    job.nan_rows_are_zero = inputs.nan_rows_are_zero;
    job.output_stride = (together > 1 ? 1 : heads) * job.value_size;
    if (inputs.code_bits == 0) {
      attach_scratch(job, keys);
    }
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sample = task / runs * together / heads;
      const auto [index, first, own_queries, skipped] = samples[sample];
      const int64_t head = task / runs * together % heads;
      const int64_t shared = head / inputs.group;
      const int64_t query = task % runs * run_length;
      if (query >= own_queries) {
        continue;
      }
      job.queries = std::min(run_length, own_queries - query) * together;
      job.query = rows_of(inputs.query, index, first + query, head);
      job.query.stride = together > 1 ? job.key_size : job.query.stride;
      job.key = rows_of(inputs.key, index, first, shared);
      job.value = rows_of(inputs.value, index, first, shared);
      job.output = output.data<float>() +
                   ((index * output.shape()[1] + first + query) * heads + head) * job.value_size;
      job.first_key = skipped;
      mask.attach(job, sample, head, skipped + query);
      if (inputs.code_bits == 0) {
        context.kernels.attention(job);
      } else {
        attend_in_integers(context.kernels, inputs, job);
      }
    }
  });
}

}  // namespace

bool packed_attention(const Context& context, const AttentionInputs& inputs,
                      std::span<const TokenSpan> spans, int64_t padded_length, Tensor& output) {
  const Mask mask(context, inputs.mask, padded_length);
  std::vector<Sample> samples;
  int64_t first = 0;
  for (const TokenSpan span : spans) {
    if (!mask.stays_within(std::ssize(samples), output.shape()[2], span)) {
      return false;
    }
    samples.push_back({0, first, span.count, span.first});
    first += span.count;
  }
  if (output.count() > 0) {
    attend(context, inputs, mask, samples, output);
  }
  return true;
}

bool hides_padding(const Context& context, const Tensor& mask, int64_t heads,
                   std::span<const TokenSpan> spans, int64_t padded_length) {
  const Mask rows(context, mask, padded_length);
  return std::ranges::all_of(spans, [&](const TokenSpan& span) {
    return rows.stays_within(&span - spans.data(), heads, span);
  });
}

void attention(const Context& context, const AttentionInputs& inputs, Tensor& output) {
  const int64_t keys = inputs.value.shape()[1];
  if (keys == 0 || output.count() == 0) {
    std::fill_n(output.data<float>(), output.count(), 0.0F);
    return;
  }
  thread_local Reentrant<std::vector<Sample>> reused;
  std::vector<Sample>& samples = reused.get();
  samples.clear();
  for (int64_t index = 0; index < output.shape()[0]; ++index) {
    samples.push_back({index, 0, output.shape()[1]});
  }
  attend(context, inputs, Mask(context, inputs.mask, keys), samples, output);
}

}  // namespace samebits
