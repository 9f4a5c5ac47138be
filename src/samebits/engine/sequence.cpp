#include "samebits/engine/sequence.h"

#include <algorithm>

namespace samebits {

namespace {

void check_request(const Request& request, const Decoder& decoder) {
  check_sampling(request.sampling, request.penalties);
  const int64_t size = std::ssize(request.prompt);
  // The last token that a full context writes is never read, but it can be scored.
  if (size == 0 || size > decoder.context_length() + (request.scored > 0 ? 1 : 0)) {
    throw ValueError("the prompt has ", size, " tokens; it must have from 1 to ",
                     decoder.context_length(), ", which the model's context holds");
  }
  if (request.max_tokens < 0 || request.logprobs.value_or(0) < 0) {
    throw ValueError("max_tokens is ", request.max_tokens, " and logprobs is ",
                     request.logprobs.value_or(0), "; both must be 0 or more");
  }
  if (request.replayed < 0 || request.replayed > request.scored || request.scored >= size) {
    throw ValueError("scored is ", request.scored, " and replayed is ", request.replayed,
                     "; each must be 0 or more, the first fewer than the prompt's ", size,
                     ", and the second no more than the first");
  }
  const auto check_token = [&](const char* place, int64_t token) {
    if (token < 0 || token >= decoder.vocabulary()) {
      throw ValueError(place, " has the token ", token,
                       ", which is outside the model's vocabulary of ", decoder.vocabulary());
    }
  };
  for (const int64_t token : request.prompt) {
    check_token("the prompt", token);
  }
  for (const auto& [token, bias] : request.penalties.logit_bias) {
    check_token("logit_bias", token);
  }
}

}  // namespace

Sequence::Sequence(int64_t id, Request request, const Decoder& decoder)
    : id(id), request_(std::move(request)), short_context_(decoder.short_context()) {
  check_request(request_, decoder);
  tokens_ = std::move(request_.prompt);
  const int64_t size = std::ssize(tokens_);
  reply_start_ = size - request_.replayed;
  next_ = size - request_.scored;
  end_ = size + std::min(request_.max_tokens, decoder.context_length() - size + 1);
  if (next_ == end_) {
    finish(Finish::kLength);
  }
}

std::span<const int64_t> Sequence::needed() const {
  return std::span(tokens_).first(std::min(std::ssize(tokens_), longest_for_now()));
}

bool Sequence::is_decoding() const {
  return cache.is_held() && next_ == std::ssize(tokens_) && cache.length() == next_ - 1;
}

bool Sequence::awaits_mask() const {
  return request_.is_constrained && std::ssize(masks) <= std::ssize(needed()) - first_draw();
}

Event Sequence::judge(const Kernels& kernels, std::span<const int64_t> before,
                      std::span<const float> logits) const {
  const int64_t index = std::ssize(before);
  Event event;
  try {
    if (index >= reply_start_) {
      std::vector<float> changed(logits.begin(), logits.end());
      penalize(changed, request_.penalties, before, reply_start_);
      if (request_.is_constrained) {
        mask_logits(changed, masks[index - first_draw()]);
      }
      event.drawn = sample_token(kernels, changed, request_.sampling, index);
    }
    event.token = index < std::ssize(tokens_) ? tokens_[index] : event.drawn;
    if (request_.logprobs) {
      const LogProbabilities logs(kernels, logits);
      event.logprob = logs.of(event.token);
      event.likeliest = logs.likeliest(*request_.logprobs);
    }
  } catch (const Error& error) {
    event.finish = Finish::kError;
    event.error = error.what();
  }
  return event;
}

void Sequence::advance(Event event) {
  const bool is_new = next_ == std::ssize(tokens_);
  if (event.finish == Finish::kError) {
    return finish(Finish::kError, event.error);
  }
  event.cached_tokens = cached_tokens.value_or(0);
  if (is_new && std::ranges::count(request_.ends, event.token) > 0) {
    event.finish = Finish::kEndToken;
    events.push_back(std::move(event));
    is_finished_ = true;
    return;
  }
  if (is_new) {
    tokens_.push_back(event.token);
  }
  if (request_.is_constrained && next_ >= reply_start_) {
    masks.pop_front();
  }
  events.push_back(std::move(event));
  if (++next_ == end_) {
    finish(Finish::kLength);
  }
}

void Sequence::finish(Finish reason, std::string error) {
  events.push_back(
      {.finish = reason, .error = std::move(error), .cached_tokens = cached_tokens.value_or(0)});
  is_finished_ = true;
}

}  // namespace samebits
