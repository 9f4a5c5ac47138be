// Causal attention for the new tokens of several sequences, whose keys and values are in pages.
#pragma once
#include <span>

#include "samebits/ops/attention/attention.h"

namespace samebits {

// One layer's part of every page: for each head, the two blocks that PagedHead describes, or
// CodePages.
struct CacheLayer {
  int64_t key_bytes() const;
  int64_t head_bytes() const;
  int64_t bytes() const;

  int64_t heads;
  int64_t key_size;
  int64_t value_size;
  // Each head of a token is kept as int8 with a scale. For floats, it is rounded as by RoundTiles.
  bool is_int8;
  int64_t offset;  // in bytes from the page's start
  // A token sees only this many of the last tokens, itself among them.
  int64_t window = INT64_MAX;
  // Whether the attention is in integers. Without is_int8, the pages then hold int16.
  bool is_integer = false;
};

// A sequence that has `past` tokens in its pages, and `count` new ones, for which they have room.
struct PagedSegment {
  std::vector<uint8_t*> pages;
  int64_t past;
  int64_t count;
  // What IsLongContext gives for its tokens.
  bool is_long = false;
};

// The operands are [1, tokens, heads, size], with one segment's tokens after another's, and there
// is no mask. Writes the keys and values to the pages, and gives the bytes of attention().
void paged_attention(const Context& context, const AttentionInputs& inputs, const CacheLayer& layer,
                     std::span<const PagedSegment> segments, Tensor& output);

}  // namespace samebits
