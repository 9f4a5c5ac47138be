#include "samebits/ops/attention/attention.h"

#include <cfloat>
#include <cmath>

#include "support.h"

namespace samebits {

namespace {

constexpr int64_t kHeads = 2;
constexpr int64_t kSize = 19;
constexpr int64_t kToken = kHeads * kSize;
constexpr float kScale = 0.25F;

// The parameter is the bits of the codes, or 0 for floats.
class AttentionOf : public testing::TestWithParam<int> {
 protected:
  // Queries, keys and values are all x.
  static Tensor attend(const Context& context, const Tensor& x, const Tensor& mask,
                       bool nan_rows_are_zero = false) {
    Tensor output(DType::kFloat32, x.shape());
    attention(context, {x, x, x, mask, kScale, nan_rows_are_zero, 1, 0, GetParam()}, output);
    return output;
  }

  // For values of at most `size`: half the step of a value, and a little for the weights.
  static double tolerance(double size) {
    return size * (GetParam() == 0 ? 1e-6 : GetParam() == 16 ? 7e-4 : 5e-3);
  }
};

INSTANTIATE_TEST_SUITE_P(Bits, AttentionOf, testing::Values(0, 16, 8));

Tensor tokens_of(const Tensor& x, int64_t first, int64_t count) {
  return Tensor::copy_of(DType::kFloat32, {1, count, kHeads, kSize},
                         x.data<float>() + first * kToken);
}

TEST_P(AttentionOf, MatchesFloat64) {
  constexpr int64_t kTokens = 101;
  const Tensor x = seeded_uniform({1, kTokens, kHeads, kSize}, 1, 1);
  const Tensor mask = seeded_uniform({kHeads, kTokens, kTokens}, 2, 3);
  const auto at = [&](int64_t token, int64_t head, int64_t i) -> double {
    return x.data<float>()[token * kToken + head * kSize + i];
  };
  std::vector<double> expected(x.count());
  for (int64_t row = 0; row < kTokens * kHeads; ++row) {
    const int64_t query = row / kHeads;
    const int64_t head = row % kHeads;
    const std::span result(&expected[row * kSize], kSize);
    double total = 0;
    for (int64_t key = 0; key < kTokens; ++key) {
      double score = mask.data<float>()[(head * kTokens + query) * kTokens + key];
      for (int64_t i = 0; i < kSize; ++i) {
        score += kScale * at(query, head, i) * at(key, head, i);
      }
      total += std::exp(score);
      for (int64_t i = 0; i < kSize; ++i) {
        result[i] += std::exp(score) * at(key, head, i);
      }
    }
    std::transform(result.begin(), result.end(), result.begin(),
                   [&](double sum) { return sum / total; });
  }
  on_every_backend([&](const Context& context) {
    const Tensor y = attend(context, x, mask);
    for (int64_t i = 0; i < y.count(); ++i) {
      ASSERT_NEAR(y.data<float>()[i], expected[i], tolerance(1));
    }
  });
}

TEST_P(AttentionOf, IgnoresPaddingOnEitherSideEvenIfItIsNaN) {
  constexpr int64_t kTokens = 37;
  const Tensor x = seeded_uniform({1, kTokens, kHeads, kSize}, 1, 2);
  on_every_backend([&](const Context& context) {
    const Tensor alone = attend(context, x, {});
    for (const float hidden : {-10000.0F, -FLT_MAX, -INFINITY}) {
      for (const int64_t before : {0, 1, 7, 21}) {
        Tensor padded =
            Tensor::filled(DType::kFloat32, {1, before + kTokens + 5, kHeads, kSize}, NAN);
        Tensor mask = Tensor::filled(DType::kFloat32, {before + kTokens + 5}, hidden);
        std::copy_n(x.data<float>(), x.count(), padded.data<float>() + before * kToken);
        std::fill_n(mask.data<float>() + before, kTokens, 0.0F);
        EXPECT_TRUE(tokens_of(attend(context, padded, mask), before, kTokens).same_bytes(alone));
      }
    }
  });
}

TEST_P(AttentionOf, UnderACausalMaskATokenSeesNothingOfLaterOnes) {
  constexpr int64_t kTokens = 70;
  constexpr int64_t kPrefix = 29;
  const auto causal = [](int64_t tokens) {
    Tensor mask = Tensor::zeros(DType::kFloat32, {tokens, tokens});
    for (int64_t query = 0; query < tokens; ++query) {
      std::fill_n(mask.data<float>() + query * (tokens + 1) + 1, tokens - query - 1, -FLT_MAX);
    }
    return mask;
  };
  Tensor x = seeded_uniform({1, kTokens, kHeads, kSize}, 1, 2);
  std::fill_n(x.data<float>() + kPrefix * kToken, kToken, NAN);
  on_every_backend([&](const Context& context) {
    const Tensor prefix = attend(context, tokens_of(x, 0, kPrefix), causal(kPrefix));
    EXPECT_TRUE(tokens_of(attend(context, x, causal(kTokens)), 0, kPrefix).same_bytes(prefix));
  });
}

TEST_P(AttentionOf, AFullyMaskedRowGivesWhatTheGraphsArithmeticGives) {
  const Tensor x = seeded_uniform({1, 2, kHeads, kSize}, 1, 2);
  on_every_backend([&](const Context& context) {
    const float mean = (x.data<float>()[0] + x.data<float>()[kToken]) / 2;
    EXPECT_NEAR(*attend(context, x, Tensor::of(-FLT_MAX)).data<float>(), mean,
                GetParam() == 0 ? 0 : tolerance(2));
    EXPECT_TRUE(std::isnan(*attend(context, x, Tensor::of(-INFINITY)).data<float>()));
    EXPECT_EQ(*attend(context, x, Tensor::of(-INFINITY), true).data<float>(), 0);
  });
}

// Equal values of one channel, under equal weights, make the largest sums that there can be.
TEST_P(AttentionOf, ManyKeysOverflowNoSum) {
  ThreadPool pool(1);
  for (const int64_t keys : {1, 16, 17, 1000, 100'000}) {
    Tensor x = Tensor::zeros(DType::kFloat32, {1, keys, 1, 2});
    for (int64_t key = 0; key < keys; ++key) {
      x.data<float>()[2 * key] = -3;
    }
    const Tensor query(DType::kFloat32, {1, 1, 1, 2}, x.data());
    Tensor y(DType::kFloat32, query.shape());
    attention({default_backend(), pool}, {query, x, x, {}, kScale, false, 1, 0, GetParam()}, y);
    // Equal weights all round the same way, each by at most half a step.
    EXPECT_NEAR(*y.data<float>(), -3, 3 * (1e-4 + 0.5 * static_cast<double>(keys) / kWeightsSum))
        << keys;
  }
}

TEST_P(AttentionOf, HeadsOfZerosKeepTheirShareAndAnInfiniteValueShows) {
  Tensor x = Tensor::zeros(DType::kFloat32, {1, 2, kHeads, kSize});
  x.data<float>()[kToken] = 4;
  x.data<float>()[kToken + kSize] = INFINITY;
  on_every_backend([&](const Context& context) {
    const Tensor y = attend(context, x, {});
    EXPECT_NEAR(*y.data<float>(), 2, tolerance(4));
    EXPECT_TRUE(std::isnan(y.data<float>()[kSize]));
  });
}

}  // namespace

}  // namespace samebits
