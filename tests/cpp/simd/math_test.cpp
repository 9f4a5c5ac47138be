// Checks the errors that docs/numerics.md states, against float64.
#include <bit>
#include <cmath>
#include <limits>

#include "samebits/base/scalar_math.h"
#include "support.h"

namespace samebits {

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Every 1009th float of each sign, and the edges of each function.
const Tensor& samples() {
  static const Tensor tensor = [] {
    std::vector<float> values{0, -87, 88.72283F, 88.72284F, 0.625F, 1, 4, 6, kInfinity, -kInfinity};
    for (uint32_t bits = 1; bits < std::bit_cast<uint32_t>(kInfinity); bits += 1009) {
      values.insert(values.end(), {std::bit_cast<float>(bits), -std::bit_cast<float>(bits)});
    }
    return Tensor::of(values);
  }();
  return tensor;
}

Tensor apply(const Kernels& kernels, Unary function, const Tensor& x) {
  Tensor y(DType::kFloat32, x.shape());
  kernels.unary(function, x.data<float>(), x.count(), y.data<float>());
  return y;
}

double ulp_of(double value) { return std::ldexp(1, std::max(std::ilogb(value), -126) - 23); }

// The largest error in ulp of the result, or of x. Every backend must give the same bytes.
double worst_error(Unary function, double (*exact)(double), bool in_ulp_of_x = false) {
  const Tensor y = apply(default_backend(), function, samples());
  for (const Kernels* kernels : usable_backends()) {
    EXPECT_TRUE(apply(*kernels, function, samples()).same_bytes(y)) << kernels->name;
    EXPECT_TRUE(std::isnan(*apply(*kernels, function, Tensor::of(std::nanf(""))).data<float>()));
  }
  double worst = 0;
  for (int64_t i = 0; i < y.count(); ++i) {
    const double x = samples().data<float>()[i];
    const double wanted = exact(x);
    const float got = y.data<float>()[i];
    if (got != static_cast<float>(wanted) && !std::isnan(wanted)) {
      const double error = std::abs(got - wanted) / ulp_of(in_ulp_of_x ? x : wanted);
      worst = std::isnan(error) ? std::numeric_limits<double>::infinity() : std::max(worst, error);
    }
  }
  return worst;
}

TEST(Math, ExpIsWithinItsBoundAndZeroBelowMinus87) {
  EXPECT_LE(worst_error(Unary::kExp, [](double x) { return x < -87 ? 0 : std::exp(x); }), 1.5);
}

TEST(Math, CoarseGeluIsWithinItsBound) {
  const Tensor exact = apply(default_backend(), Unary::kGelu, samples());
  const Tensor y = apply(default_backend(), Unary::kCoarseGelu, samples());
  for (const Kernels* kernels : usable_backends()) {
    EXPECT_TRUE(apply(*kernels, Unary::kCoarseGelu, samples()).same_bytes(y)) << kernels->name;
    EXPECT_TRUE(
        std::isnan(*apply(*kernels, Unary::kCoarseGelu, Tensor::of(std::nanf(""))).data<float>()));
  }
  for (int64_t i = 0; i < y.count(); ++i) {
    if (y.data<float>()[i] != exact.data<float>()[i]) {
      ASSERT_NEAR(y.data<float>()[i], exact.data<float>()[i], 1.7e-4) << samples().data<float>()[i];
    }
  }
}

TEST(Math, ErfIsWithinItsBound) {
  EXPECT_LE(worst_error(Unary::kErf, [](double x) { return std::erf(x); }), 1.5);
}

TEST(Math, TanhIsWithinItsBound) {
  EXPECT_LE(worst_error(Unary::kTanh, [](double x) { return std::tanh(x); }), 1.5);
}

TEST(Math, SigmoidIsWithinItsBound) {
  EXPECT_LE(
      worst_error(Unary::kSigmoid, [](double x) { return x < -87 ? 0 : 1 / (1 + std::exp(-x)); }),
      3);
}

TEST(Math, GeluIsWithinItsBound) {
  EXPECT_LE(worst_error(
                Unary::kGelu, [](double x) { return x / 2 * std::erfc(-x / std::sqrt(2)); }, true),
            2);
  const auto by_tanh = [](double x) {
    return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
  };
  EXPECT_LE(worst_error(Unary::kGeluTanh, by_tanh, true), 3);
}

TEST(Math, LogAndPowAreWithinOneUlp) {
  const auto expect_close = [](double got, double wanted) {
    const auto rounded = static_cast<float>(got);
    EXPECT_TRUE(rounded == static_cast<float>(wanted) || (std::isnan(got) && std::isnan(wanted)) ||
                std::abs(rounded - wanted) <= ulp_of(wanted))
        << got << " for " << wanted;
  };
  for (int64_t i = 0; i < samples().count(); i += i < 10 ? 1 : 101) {
    const double x = samples().data<float>()[i];
    expect_close(portable_log(x), std::log(x));
    for (const double exponent : {0.0, 2.0, -3.0, 0.5, -1.75, 101.0}) {
      expect_close(portable_pow(x, exponent), std::pow(x, exponent));
    }
  }
}

}  // namespace

}  // namespace samebits
