// One request on its way through the engine: its tokens, and what each row of logits means for it.
#pragma once
#include "samebits/engine/drafter.h"
#include "samebits/engine/page_pool.h"
#include "samebits/engine/request.h"

namespace samebits {

using TokenMask = std::vector<uint32_t>;

class Sequence {
 public:
  // Throws ValueError if the request is not valid for the decoder.
  Sequence(int64_t id, Request request, const Decoder& decoder);

  // The tokens that the cache must hold before the next one can be drawn.
  std::span<const int64_t> needed() const;
  // Those of them whose logits are not wanted, which may come from another request's pages.
  std::span<const int64_t> reusable() const { return std::span(tokens_).first(next_ - 1); }
  // The most tokens that its cache will ever hold.
  int64_t longest() const { return end_ - 1; }
  // Whether its next logits follow more than the decoder's short_context(). Until then, its cache
  // goes no further than that, so a token's logits depend only on the tokens before it.
  bool is_long() const { return next_ > short_context_; }
  int64_t longest_for_now() const {
    return is_long() ? longest() : std::min(longest(), short_context_);
  }
  int64_t reply_start() const { return reply_start_; }
  const Request& request() const { return request_; }
  bool is_finished() const { return is_finished_; }
  // Whether all that it needs is the logits of its last token.
  bool is_decoding() const;
  // How many rows of logits it wants from a run that brings its cache to `length`.
  int64_t wanted(int64_t length) const { return std::max<int64_t>(length + 1 - next_, 0); }
  bool awaits_mask() const;

  // What the logits that follow `before` say. It changes nothing, so threads may judge many rows.
  Event judge(const Kernels& kernels, std::span<const int64_t> before,
              std::span<const float> logits) const;
  // Takes the verdict on its next token.
  void advance(Event event);
  void finish(Finish reason, std::string error = "");

  const int64_t id;
  PagePool::Lease cache;
  // Unknown until it first gets pages.
  std::optional<int64_t> cached_tokens;
  DraftLength draft_length;
  std::deque<TokenMask> masks;
  // Those that the engine has not passed on yet.
  std::vector<Event> events;

 private:
  int64_t first_draw() const { return std::max(next_, reply_start_); }

  Request request_;
  int64_t short_context_;
  std::vector<int64_t> tokens_;
  int64_t reply_start_;
  // The index of the token that its next event is about, and the index at which it ends.
  int64_t next_;
  int64_t end_;
  bool is_finished_ = false;
};

}  // namespace samebits
