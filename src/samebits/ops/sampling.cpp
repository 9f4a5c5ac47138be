#include "samebits/ops/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "samebits/base/float_mode.h"
#include "samebits/base/mix.h"
#include "samebits/base/scalar_math.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

int64_t likeliest(std::span<const float> logits) {
  int64_t best = 0;
  bool has_nan = false;
  float top = -INFINITY;
  for (int64_t token = 0; token < std::ssize(logits); ++token) {
    if (!(logits[token] <= top)) {
      has_nan = has_nan || std::isnan(logits[token]);
      best = token;
      top = logits[token];
    }
  }
  if (has_nan || !std::isfinite(top)) {
    throw ValueError("the model's logits hold NaN or have no finite maximum");
  }
  return best;
}

// exp((logit - the largest) / temperature)
std::vector<float> weights_of(const Kernels& kernels, std::span<const float> logits, float largest,
                              float temperature) {
  std::vector<float> weights(logits.size());
  const int64_t count = std::ssize(logits);
  kernels.binary(Binary::kSub, logits.data(), 1, &largest, 0, count, weights.data());
  kernels.binary(Binary::kDiv, weights.data(), 1, &temperature, 0, count, weights.data());
  kernels.unary(Unary::kExp, weights.data(), count, weights.data());
  return weights;
}

double total_of(const std::vector<float>& weights, const std::vector<int32_t>& tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), 0.0,
                         [&](double sum, int32_t token) { return sum + weights[token]; });
}

auto by_descending(std::span<const float> weights) {
  return [=](int32_t a, int32_t b) {
    return weights[a] > weights[b] || (weights[a] == weights[b] && a < b);
  };
}

// By descending weight. It sorts only as far as it must, a growing piece at a time.
void keep_likeliest(std::span<const float> weights, int64_t most, double mass,
                    std::vector<int32_t>& tokens) {
  constexpr int64_t kFirstPiece = 64;
  most = std::min(most, std::ssize(tokens));
  int64_t kept = 0;
  double sum = 0;
  for (int64_t sorted = 0; kept < most && sum < mass; sum += weights[tokens[kept++]]) {
    if (kept == sorted) {
      sorted = std::min(most, std::max(kFirstPiece, 8 * sorted));
      std::partial_sort(tokens.begin() + kept, tokens.begin() + sorted, tokens.end(),
                        by_descending(weights));
    }
  }
  tokens.resize(kept);
}

void check_token(int64_t token, size_t vocabulary) {
  if (token < 0 || std::cmp_greater_equal(token, vocabulary)) {
    throw ValueError("the token ", token, " is outside the model's vocabulary of ", vocabulary);
  }
}

void check_range(const char* name, float value, bool is_allowed, const char* wanted) {
  if (!is_allowed) {
    throw ValueError(name, " is ", value, "; it must be ", wanted);
  }
}

}  // namespace

void check_sampling(const Sampling& sampling, const Penalties& penalties) {
  constexpr float kLargestChange = 100;
  const auto [temperature, top_k, top_p, seed, min_p] = sampling;
  check_range("temperature", temperature, temperature >= 0 && std::isfinite(temperature),
              "0 or more, and finite");
  check_range("top_k", static_cast<float>(top_k), top_k >= 0, "1 or more, or 0 for all");
  check_range("top_p", top_p, top_p > 0 && top_p <= 1, "above 0 and at most 1");
  check_range("min_p", min_p, min_p >= 0 && min_p <= 1, "from 0 to 1");
  check_range("repetition_penalty", penalties.repetition,
              penalties.repetition >= 1 / kLargestChange && penalties.repetition <= kLargestChange,
              "from 0.01 to 100");
  const auto check_change = [](const char* name, float change) {
    check_range(name, change, std::abs(change) <= kLargestChange, "from -100 to 100");
  };
  check_change("frequency_penalty", penalties.frequency);
  check_change("presence_penalty", penalties.presence);
  for (const auto& [token, bias] : penalties.logit_bias) {
    check_change("a logit_bias", bias);
  }
}

void penalize(std::span<float> logits, const Penalties& penalties, std::span<const int64_t> tokens,
              int64_t reply_start) {
  const StandardFloatMode mode;
  for (const auto& [token, bias] : penalties.logit_bias) {
    check_token(token, logits.size());
    logits[token] += bias;
  }
  if (penalties.repetition == 1 && penalties.frequency == 0 && penalties.presence == 0) {
    return;
  }
  std::unordered_map<int64_t, float> in_reply;
  for (int64_t index = 0; index < std::ssize(tokens); ++index) {
    in_reply[tokens[index]] += index >= reply_start ? 1 : 0;
  }
  for (const auto& [token, count] : in_reply) {
    check_token(token, logits.size());
    float& logit = logits[token];
    logit = logit > 0 ? logit / penalties.repetition : logit * penalties.repetition;
    logit -= count > 0 ? count * penalties.frequency + penalties.presence : 0;
  }
}

void mask_logits(std::span<float> logits, std::span<const uint32_t> allowed) {
  for (size_t token = 0; token < logits.size(); ++token) {
    const bool is_allowed =
        token / 32 < allowed.size() && (allowed[token / 32] >> token % 32 & 1) != 0;
    logits[token] = is_allowed ? logits[token] : -INFINITY;
  }
}

LogProbabilities::LogProbabilities(const Kernels& kernels, std::span<const float> logits)
    : logits_(logits) {
  const StandardFloatMode mode;
  largest_ = logits[samebits::likeliest(logits)];
  const std::vector<float> weights = weights_of(kernels, logits, largest_, 1);
  log_total_ = portable_log(kernels.sum(weights.data(), std::ssize(weights)));
}

double LogProbabilities::of(int64_t token) const {
  const StandardFloatMode mode;
  check_token(token, logits_.size());
  return logits_[token] - largest_ - log_total_;
}

std::vector<std::pair<int64_t, double>> LogProbabilities::likeliest(int64_t count) const {
  std::vector<int32_t> tokens(count > 0 ? logits_.size() : 0);
  std::iota(tokens.begin(), tokens.end(), 0);
  const auto end = tokens.begin() + std::min(count, std::ssize(tokens));
  std::partial_sort(tokens.begin(), end, tokens.end(), by_descending(logits_));
  std::vector<std::pair<int64_t, double>> found;
  std::for_each(tokens.begin(), end, [&](int32_t token) { found.emplace_back(token, of(token)); });
  return found;
}

int64_t sample_token(const Kernels& kernels, std::span<const float> logits,
                     const Sampling& sampling, int64_t position) {
  const StandardFloatMode mode;
  const int64_t best = likeliest(logits);
  if (sampling.temperature == 0) {
    return best;
  }
  const std::vector<float> weights =
      weights_of(kernels, logits, logits[best], sampling.temperature);
  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  if (sampling.top_k > 0) {
    keep_likeliest(weights, sampling.top_k, INFINITY, tokens);
  }
  if (sampling.top_p < 1) {
    keep_likeliest(weights, INT64_MAX, sampling.top_p * total_of(weights, tokens), tokens);
  }
  if (sampling.min_p > 0) {
    std::erase_if(tokens, [&](int32_t token) { return weights[token] < sampling.min_p; });
  }
  const double uniform = static_cast<double>(mix(mix(sampling.seed) + position) >> 11) * 0x1p-53;
  const double drawn = uniform * total_of(weights, tokens);
  double sum = 0;
  for (const int32_t token : tokens) {
    sum += weights[token];
    if (sum > drawn) {
      return token;
    }
  }
  return best;
}

double log_likelihood(const Context& context, const Tensor& logits,
                      std::span<const int64_t> tokens) {
  const int64_t size = logits.shape().back();
  std::vector<double> logs(tokens.size());
  for_each_index(context.pool, std::ssize(tokens), size, [&](int64_t row) {
    const std::span own(logits.data<float>() + row * size, size);
    logs[row] = LogProbabilities(context.kernels, own).of(tokens[row]);
  });
  return std::accumulate(logs.begin(), logs.end(), 0.0);
}

}  // namespace samebits
