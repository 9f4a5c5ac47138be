#include "samebits/ops/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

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

// By descending weight. It sorts only as far as it must, a growing piece at a time.
void keep_likeliest(const std::vector<float>& weights, int64_t most, double mass,
                    std::vector<int32_t>& tokens) {
  constexpr int64_t kFirstPiece = 64;
  const auto is_likelier = [&](int32_t a, int32_t b) {
    return weights[a] > weights[b] || (weights[a] == weights[b] && a < b);
  };
  most = std::min(most, std::ssize(tokens));
  int64_t kept = 0;
  double sum = 0;
  for (int64_t sorted = 0; kept < most && sum < mass; sum += weights[tokens[kept++]]) {
    if (kept == sorted) {
      sorted = std::min(most, std::max(kFirstPiece, 8 * sorted));
      std::partial_sort(tokens.begin() + kept, tokens.begin() + sorted, tokens.end(), is_likelier);
    }
  }
  tokens.resize(kept);
}

}  // namespace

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
    if (tokens[row] < 0 || tokens[row] >= size) {
      throw ValueError("the token ", tokens[row], " is outside the model's vocabulary of ", size);
    }
    const std::span own(logits.data<float>() + row * size, size);
    const float largest = own[likeliest(own)];
    const std::vector<float> weights = weights_of(context.kernels, own, largest, 1);
    logs[row] =
        own[tokens[row]] - largest - portable_log(context.kernels.sum(weights.data(), size));
  });
  return std::accumulate(logs.begin(), logs.end(), 0.0);
}

}  // namespace samebits
