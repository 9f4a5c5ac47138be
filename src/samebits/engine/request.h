// What an Engine is asked, and what it answers.
#pragma once
#include <optional>

#include "samebits/ops/sampling.h"

namespace samebits {

struct Request {
  std::vector<int64_t> prompt;
  // The most tokens to write. A full context also ends the reply.
  int64_t max_tokens = 0;
  Sampling sampling = {};
  Penalties penalties = {};
  // Drawing one of these ends the reply, and is no part of it.
  std::vector<int64_t> ends = {};
  // How many of the prompt's last tokens get an event, and how many of those count as the start of
  // the reply: for them, the event also says what would have been drawn.
  int64_t scored = 0;
  int64_t replayed = 0;
  // If it is set, events have log-probabilities, and those of this many likeliest tokens.
  std::optional<int64_t> logprobs = {};
  // Each draw waits for a mask from Engine::allow.
  bool is_constrained = false;
};

enum class Finish : uint8_t { kNotYet, kEndToken, kLength, kError };

// One token of a request, given or written. Its last event has a `finish`, and no token unless
// that is the end token.
struct Event {
  int64_t token = -1;
  int64_t drawn = -1;
  // The model's own, before any temperature, penalty or mask.
  double logprob = 0;
  std::vector<std::pair<int64_t, double>> likeliest = {};
  Finish finish = Finish::kNotYet;
  std::string error = {};
  // How many of the prompt's tokens were in the cache already. This alone depends on other
  // requests.
  int64_t cached_tokens = 0;
};

}  // namespace samebits
