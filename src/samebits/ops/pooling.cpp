#include "samebits/ops/pooling.h"

#include <cmath>
#include <map>

#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

constexpr float kShortestLength = 1e-12F;

using TokenPooling = float (*)(const Kernels& kernels, const std::vector<float>& values);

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

float first_of(const Kernels& /*kernels*/, const std::vector<float>& values) { return values[0]; }
float last_of(const Kernels& /*kernels*/, const std::vector<float>& values) {
  return values.back();
}

TokenPooling pooling_named(std::string_view name) {
  const std::map<std::string_view, TokenPooling> poolings{
      {"mean", mean_of}, {"max", max_of}, {"cls", first_of}, {"last", last_of}};
  if (!poolings.contains(name)) {
    throw ValueError("pooling is '", name, "'; it must be mean, max, cls or last");
  }
  return poolings.at(name);
}

// Calls map(from, size, to) for each row of a float32 tensor along its last axis.
template <typename Map>
Tensor map_rows(ThreadPool& pool, const Tensor& input, Map map) {
  const int64_t size = input.shape()[normalize_axis(-1, input.rank())];
  Tensor output(DType::kFloat32, input.shape());
  for_each_index(pool, size == 0 ? 0 : input.count() / size, size, [&](int64_t row) {
    map(input.data<float>() + row * size, size, output.data<float>() + row * size);
  });
  return output;
}

}  // namespace

Tensor pool_tokens(const Context& context, const Tensor& hidden, const Tensor& mask,
                   std::string_view mode) {
  const TokenPooling pooling = pooling_named(mode);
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
      output.data<float>()[sample * size + i] = pooling(context.kernels, values);
    }
  });
  return output;
}

Tensor normalize_rows(const Context& context, const Tensor& x) {
  const Tensor input = as_float32(context, x, "x");
  return map_rows(context.pool, input, [&](const float* from, int64_t size, float* to) {
    context.kernels.binary(Binary::kMul, from, 1, from, 1, size, to);
    const float length = std::max(std::sqrt(context.kernels.sum(to, size)), kShortestLength);
    context.kernels.binary(Binary::kDiv, from, 1, &length, 0, size, to);
  });
}

Tensor class_scores(const Context& context, const Tensor& logits, std::string_view activation) {
  if (activation != "softmax" && activation != "sigmoid" && activation != "none") {
    throw ValueError("activation is '", activation, "'; it must be softmax, sigmoid or none");
  }
  const Tensor input = as_float32(context, logits, "logits");
  return map_rows(context.pool, input, [&](const float* from, int64_t classes, float* to) {
    if (activation == "softmax") {
      context.kernels.softmax(from, classes, to);
    } else if (activation == "sigmoid") {
      context.kernels.unary(Unary::kSigmoid, from, classes, to);
    } else {
      std::copy_n(from, classes, to);
    }
  });
}

}  // namespace samebits
