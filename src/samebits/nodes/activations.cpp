// Element-wise functions that have no kernel of their own. Most are a kernel's function with a
// little arithmetic before and after it.
#include <cmath>

#include "samebits/base/scalar_math.h"
#include "samebits/nodes/operator.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

// Small enough to stay in the first cache between the three steps.
constexpr int64_t kBlock = 1024;
constexpr float kDefaultLeak = 0.01F;
constexpr float kSeluAlpha = 1.67326319F;
constexpr float kSeluGamma = 1.05070102F;
// From here on, tanh(softplus(x)) rounds to 1.
constexpr float kMishIsLinearFrom = 20;

// Without a branch, which the signs of activations would defeat.
float choose(bool condition, float yes, float no) {
  const std::array<float, 2> both{no, yes};
  return both[condition ? 1 : 0];
}

template <typename T, typename Function>
void map_elements(const Call& call, Function function) {
  call.context.pool.for_ranges(call.output().count(), 1, [&](int64_t begin, int64_t end) {
    const T* x = call.input(0).data<T>();
    std::transform(x + begin, x + end, call.output().data<T>() + begin, function);
  });
}

// y = after(x, function(before(x)))
template <typename Before, typename After>
void map_around(const Call& call, Before before, Unary function, After after) {
  call.context.pool.for_ranges(call.output().count(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t count = std::min(kBlock, end - first);
      const float* x = call.input(0).data<float>() + first;
      float* y = call.output().data<float>() + first;
      std::transform(x, x + count, y, before);
      call.context.kernels.unary(function, y, count, y);
      std::transform(x, x + count, y, y, after);
    }
  });
}

float alpha_of(const Call& call, float fallback) {
  return call.node.attributes.real("alpha", fallback);
}

float leaky(float x, float slope) { return x * choose(x < 0, slope, 1); }

void run_leaky_relu(const Call& call) {
  const float slope = alpha_of(call, kDefaultLeak);
  map_elements<float>(call, [=](float x) { return leaky(x, slope); });
}

void prelu_shapes(Inference& node) {
  const Dims joint = broadcast(node.shape(0), node.shape(1));
  if (node.rank(1) > node.rank(0) ||
      (concrete(joint) && concrete(node.shape(0)) && joint != node.shape(0))) {
    throw ValueError("a slope of shape ", node.shape(1), " does not broadcast to the input's ",
                     node.shape(0));
  }
  shape_of_first(node);
}

void run_prelu(const Call& call) {
  const Tensor& slopes = call.input(1);
  Tensor& output = call.output();
  for_each_strided_run(call.context.pool, output.shape(),
                       {broadcast_strides(slopes.shape(), output.rank())},
                       [&](const StridedRun& run) {
                         const float* x = call.input(0).data<float>() + run.first;
                         const float* slope = slopes.data<float>() + run.offset[0];
                         float* y = output.data<float>() + run.first;
                         for (int64_t i = 0; i < run.count; ++i) {
                           y[i] = leaky(x[i], slope[i * run.step[0]]);
                         }
                       });
}

void run_thresholded_relu(const Call& call) {
  const float threshold = alpha_of(call, 1);
  map_elements<float>(call, [=](float x) { return choose(x > threshold, x, 0); });
}

// gamma (x < 0 ? alpha (exp(x / width) - 1) : x). With t = tanh(u / 2), exp(u) - 1 is
// 2 t / (1 - t), which keeps its precision near 0.
void exponential_unit(const Call& call, float alpha, float width, float gamma) {
  map_around(
      call, [=](float x) { return x / width / 2; }, Unary::kTanh,
      [=](float x, float t) { return gamma * choose(x < 0, alpha * (2 * t / (1 - t)), x); });
}

void run_elu(const Call& call) { exponential_unit(call, alpha_of(call, 1), 1, 1); }

void run_selu(const Call& call) {
  exponential_unit(call, alpha_of(call, kSeluAlpha), 1,
                   call.node.attributes.real("gamma", kSeluGamma));
}

void run_celu(const Call& call) {
  const float alpha = alpha_of(call, 1);
  if (alpha > 0) {
    exponential_unit(call, alpha, alpha, 1);
    return;
  }
  // The exponent is positive, and 1 - t would cancel.
  map_around(
      call, [=](float x) { return x / alpha; }, Unary::kExp,
      [=](float x, float e) { return choose(x < 0, alpha * (e - 1), x); });
}

void run_softplus(const Call& call) {
  map_around(
      call, [](float x) { return -std::abs(x); }, Unary::kExp,
      [](float x, float e) { return static_cast<float>(choose(x < 0, 0, x) + portable_log1p(e)); });
}

// With e = exp(x) and n = e (e + 2), tanh(log(1 + e)) is n / (n + 2).
void run_mish(const Call& call) {
  map_around(
      call, [](float x) { return std::min(x, kMishIsLinearFrom); }, Unary::kExp,
      [](float x, float e) {
        const float n = e * (e + 2);
        return x * (n / (n + 2));
      });
}

void run_softsign(const Call& call) {
  map_elements<float>(call, [](float x) { return x / (1 + std::abs(x)); });
}

template <double (*Function)(float)>
void run_in_float64(const Call& call) {
  map_elements<float>(call, [](float x) { return static_cast<float>(Function(x)); });
}

DType sign_dtype(const Inference& node) {
  node.expect(0, {DType::kFloat32, DType::kFloat64, DType::kInt8, DType::kInt16, DType::kInt32,
                  DType::kInt64});
  return node.input(0).dtype;
}

void run_sign(const Call& call) {
  with_type(call.output().dtype(), [&]<typename T>(T) {
    map_elements<T>(
        call, [](T x) { return x == 0 || std::isnan(x) ? x : static_cast<T>(x > 0 ? 1 : -1); });
  });
}

}  // namespace

void add_activation_operators(OperatorTable& table) {
  table.add("LeakyRelu", 1, 1, float32_only, shape_of_first, run_leaky_relu, elementwise("alpha"));
  table.add("PRelu", 2, 2, float32_only, prelu_shapes, run_prelu, elementwise());
  table.add("ThresholdedRelu", 1, 1, float32_only, shape_of_first, run_thresholded_relu,
            elementwise("alpha"));
  table.add("Elu", 1, 1, float32_only, shape_of_first, run_elu, elementwise("alpha"));
  table.add("Selu", 1, 1, float32_only, shape_of_first, run_selu, elementwise("alpha gamma"));
  table.add("Celu", 1, 1, float32_only, shape_of_first, run_celu, elementwise("alpha"));
  table.add("Softplus", 1, 1, float32_only, shape_of_first, run_softplus, elementwise());
  table.add("Mish", 1, 1, float32_only, shape_of_first, run_mish, elementwise());
  table.add("Softsign", 1, 1, float32_only, shape_of_first, run_softsign, elementwise());
  table.add("Sin", 1, 1, float32_only, shape_of_first, run_in_float64<portable_sin>, elementwise());
  table.add("Cos", 1, 1, float32_only, shape_of_first, run_in_float64<portable_cos>, elementwise());
  table.add("Sign", 1, 1, sign_dtype, shape_of_first, run_sign, elementwise());
}

}  // namespace samebits
