#include "samebits/quantize/differences.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "samebits/base/error.h"
#include "samebits/base/float_mode.h"
#include "samebits/base/scalar_math.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

constexpr double kLargestDivergence = 100;

// The same infinity on both sides, as in a masked score, is no difference.
bool counts(float expected, float actual) { return !std::isinf(expected) || expected != actual; }

void check_comparable(const Tensor& expected, const Tensor& actual) {
  if (expected.shape() != actual.shape() || expected.dtype() != DType::kFloat32 ||
      actual.dtype() != DType::kFloat32) {
    throw ValueError("cannot compare ", expected.dtype(), ' ', expected.shape(), " with ",
                     actual.dtype(), ' ', actual.shape());
  }
}

// A row's softmax is weights / total.
struct Distribution {
  Distribution(const Kernels& kernels, std::span<const float> logits)
      : largest(*std::ranges::max_element(logits)), weights(logits.size()) {
    kernels.binary(Binary::kSub, logits.data(), 1, &largest, 0, std::ssize(logits), weights.data());
    kernels.unary(Unary::kExp, weights.data(), std::ssize(logits), weights.data());
    for (const float weight : weights) {
      total += weight;
    }
  }

  float largest;
  std::vector<float> weights;
  double total = 0;
};

double kl_divergence(const Kernels& kernels, std::span<const float> expected,
                     std::span<const float> actual) {
  const Distribution p(kernels, expected);
  const Distribution q(kernels, actual);
  const double shift = static_cast<double>(p.largest) - q.largest;
  double sum = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    if (const double weight = p.weights[index]; weight > 0) {
      sum += weight * (static_cast<double>(expected[index]) - actual[index] - shift);
    }
  }
  if (!std::isfinite(sum + p.total + q.total)) {
    return kLargestDivergence;
  }
  return std::clamp(sum / p.total + portable_log(q.total / p.total), 0.0, kLargestDivergence);
}

}  // namespace

void Difference::add(const Tensor& expected, const Tensor& actual) {
  const Difference whole = differences_along(expected.reshaped({1, expected.count()}),
                                             actual.reshaped({1, actual.count()}), 0)
                               .front();
  total += whole.total;
  signal += whole.signal;
  product += whole.product;
  noise += whole.noise;
}

double Difference::cosine() const {
  const double exact = product / std::sqrt(signal * (noise + 2 * product - signal));
  if (noise == 0) {
    return 1;
  }
  return std::isfinite(exact) ? std::clamp(exact, -1.0, 1.0) : 0;
}

std::vector<Difference> differences_along(const Tensor& expected, const Tensor& actual, int axis) {
  check_comparable(expected, actual);
  const StandardFloatMode mode;
  axis = normalize_axis(axis, expected.rank());
  const int64_t inner = expected.shape().count(axis + 1, expected.rank());
  const int64_t count = expected.count();
  const auto* exact = expected.data<float>();
  const auto* rounded = actual.data<float>();
  std::vector<Difference> differences(expected.shape()[axis]);
  for (int64_t at = 0; at < count;) {
    for (Difference& stored : differences) {
      Difference own = stored;
      for (const int64_t end = at + inner; at < end; ++at) {
        if (counts(exact[at], rounded[at])) {
          own.add(exact[at], rounded[at]);
        }
      }
      stored = own;
    }
  }
  return differences;
}

std::vector<double> kl_divergences(const Context& context, const Tensor& expected,
                                   const Tensor& actual) {
  check_comparable(expected, actual);
  const StandardFloatMode mode;
  const int64_t size = expected.shape()[normalize_axis(-1, expected.rank())];
  std::vector<double> divergences(size == 0 ? 0 : expected.count() / size);
  for_each_index(context.pool, std::ssize(divergences), size, [&](int64_t row) {
    divergences[row] =
        kl_divergence(context.kernels, std::span(expected.data<float>() + row * size, size),
                      std::span(actual.data<float>() + row * size, size));
  });
  return divergences;
}

}  // namespace samebits
