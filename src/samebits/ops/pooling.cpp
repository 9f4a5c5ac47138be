#include "samebits/ops/pooling.h"

#include <array>
#include <cmath>

#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

constexpr float kShortestLength = 1e-12F;

struct TokenPooling {
  std::string_view name;
  float (*reduce)(const Kernels& kernels, const std::vector<float>& values);
};

float mean_of(const Kernels& kernels, const std::vector<float>& values) {
  return kernels.sum(values.data(), std::ssize(values)) / static_cast<float>(values.size());
}

float max_of(const Kernels& /*kernels*/, const std::vector<float>& values) {
  float largest = values.front();
  for (const float value : values) {
    largest = value > largest || std::isnan(value) ? value : largest;
  }
  return largest;
}

constexpr std::array<TokenPooling, 4> kPoolings{{
    {"mean", mean_of},
    {"max", max_of},
    {"cls", [](const Kernels&, const std::vector<float>& values) { return values.front(); }},
    {"last", [](const Kernels&, const std::vector<float>& values) { return values.back(); }},
}};

const TokenPooling& pooling_named(std::string_view name) {
  for (const TokenPooling& pooling : kPoolings) {
    if (pooling.name == name) {
      return pooling;
    }
  }
  throw ValueError("pooling is '", name, "'; it must be mean, max, cls or last");
}

}  // namespace

Tensor pool_tokens(const Context& context, const Tensor& hidden, const Tensor& mask,
                   std::string_view mode) {
  const TokenPooling& pooling = pooling_named(mode);
  if (hidden.rank() != 3 || mask.shape() != hidden.shape().slice(0, 2)) {
    throw ValueError("pooling needs [batch, tokens, size] and a mask of [batch, tokens]; got ",
                     hidden.shape(), " and ", mask.shape());
  }
  const Tensor input = as_float32(context, hidden, "hidden");
  const int64_t tokens = input.shape()[1];
  const int64_t size = input.shape()[2];
  Tensor output = Tensor::zeros(DType::kFloat32, {input.shape()[0], size});
  for_each_index(context.pool, input.shape()[0], tokens * size, [&](int64_t sample) {
    std::vector<const float*> real;
    for (int64_t token = sample * tokens; token < (sample + 1) * tokens; ++token) {
      if (mask.integer_at(token) != 0) {
        real.push_back(input.data<float>() + token * size);
      }
    }
    std::vector<float> values(real.size());
    for (int64_t i = 0; i < size && !real.empty(); ++i) {
      std::transform(real.begin(), real.end(), values.begin(),
                     [i](const float* token) { return token[i]; });
      output.data<float>()[sample * size + i] = pooling.reduce(context.kernels, values);
    }
  });
  return output;
}

Tensor normalize_rows(const Context& context, const Tensor& x) {
  const Tensor input = as_float32(context, x, "x");
  const int last = normalize_axis(-1, input.rank());
  const int64_t size = input.shape()[last];
  Tensor output(DType::kFloat32, input.shape());
  for_each_index(context.pool, input.shape().count(0, last), size, [&](int64_t row) {
    const float* from = input.data<float>() + row * size;
    float* to = output.data<float>() + row * size;
    context.kernels.binary(Binary::kMul, from, 1, from, 1, size, to);
    const float length = std::max(std::sqrt(context.kernels.sum(to, size)), kShortestLength);
    context.kernels.binary(Binary::kDiv, from, 1, &length, 0, size, to);
  });
  return output;
}

}  // namespace samebits
