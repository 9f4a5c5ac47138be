// Scaled dot-product attention in float32 or integers, reading its operands where the projections
// left them.
#pragma once
#include "samebits/base/memory.h"
#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// A key is hidden from a query when its mask is more than this below the largest in the query's
// row. Its weight is then exactly 0, and a NaN in its key or value is never read.
inline constexpr float kHidingMargin = 8192;

// Axes of size 1 broadcast. The caller has checked the shapes.
struct AttentionInputs {
  const Tensor& query;  // [batch, queries, heads, key size]
  const Tensor& key;    // [batch, keys, heads, key size]
  const Tensor& value;  // [batch, keys, heads, value size]
  const Tensor& mask;   // added to the scores, [batch, heads, queries, keys]; may be absent
  float scale;
  // A row whose weights are NaN, as when its whole mask is -inf, gives zeros.
  bool nan_rows_are_zero;
  // This many neighbouring heads of the query share one of the key and the value.
  int64_t group = 1;
  // Soft-capping: unless this is 0, a score is scale * tanh(inner_scale * product).
  float inner_scale = 0;
  // 16 or 8 for attention in integers, whose keys and values have that many bits. 0 for floats.
  int code_bits = 0;
};

// The tokens of a padded sample that are computed.
struct TokenSpan {
  int64_t first;
  int64_t count;
};

// output: [batch, queries, heads, value size]
void attention(const Context& context, const AttentionInputs& inputs, Tensor& output);

// Self-attention within samples whose tokens follow each other, as
// [1, tokens, heads, size]. The mask is that of the padded batch. Returns false, with nothing done,
// if it lets a real token see a padded one.
bool packed_attention(const Context& context, const AttentionInputs& inputs,
                      std::span<const TokenSpan> spans, int64_t padded_length, Tensor& output);

// For a mask with one row for each sample's queries: whether it hides the keys outside the spans.
bool hides_padding(const Context& context, const Tensor& mask, int64_t heads,
                   std::span<const TokenSpan> spans, int64_t padded_length);

}  // namespace samebits
