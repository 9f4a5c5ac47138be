// From a language model's logits to a token, or to a token's probability.
#pragma once
#include <map>
#include <span>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

struct Sampling {
  // With 0, the likeliest token; of equals, the first.
  float temperature = 0;
  // Keeps this many of the likeliest tokens, or all for 0; then the fewest of those that hold this
  // share of their probability.
  int64_t top_k = 0;
  float top_p = 1;
  uint64_t seed = 0;
  // Then leaves out the tokens that are less than this times as likely as the likeliest.
  float min_p = 0;
};

// Changes to the logits, in this order, before a token is drawn.
struct Penalties {
  std::map<int64_t, float> logit_bias = {};
  // Divides the positive logits, and multiplies the negative ones, of all tokens so far.
  float repetition = 1;
  // Subtracted for each time that a token is in the reply, and once if it is there at all.
  float frequency = 0;
  float presence = 0;
};

// Throws ValueError for a setting that is out of its range.
void check_sampling(const Sampling& sampling, const Penalties& penalties);

// The reply is the part of `tokens` from `reply_start` on.
void penalize(std::span<float> logits, const Penalties& penalties, std::span<const int64_t> tokens,
              int64_t reply_start);

// Leaves only the tokens whose bits are set: token t has bit t % 32 of word t / 32.
void mask_logits(std::span<float> logits, std::span<const uint32_t> allowed);

// The natural logarithms of the probabilities that one row of logits gives.
class LogProbabilities {
 public:
  LogProbabilities(const Kernels& kernels, std::span<const float> logits);

  double of(int64_t token) const;
  // By descending probability; of equals, the first token comes first.
  std::vector<std::pair<int64_t, double>> likeliest(int64_t count) const;

 private:
  std::span<const float> logits_;
  float largest_;
  double log_total_;
};

// The result depends on the arguments alone. Throws ValueError if a logit is NaN.
int64_t sample_token(const Kernels& kernels, std::span<const float> logits,
                     const Sampling& sampling, int64_t position);

// The sum, over the rows of `logits`, of the natural logarithm of that row's token's probability.
double log_likelihood(const Context& context, const Tensor& logits,
                      std::span<const int64_t> tokens);

}  // namespace samebits
