// Element-wise operators of one input. Those that have no kernel of their own are mostly a
// kernel's function with a little arithmetic before and after it.

#include <cmath>

#include "samebits/base/scalar_math.h"
#include "samebits/nodes/kinds.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/rules.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

// Small enough to stay in the L1 cache between the three steps of map_around.
constexpr int64_t kBlock = 1024;
constexpr float kDefaultLeak = 0.01F;
constexpr float kSeluAlpha = 1.67326319F;
constexpr float kSeluGamma = 1.05070102F;
// From here on, tanh(softplus(x)) rounds to 1.
constexpr float kMishIsLinearFrom = 20;

// Chooses without a branch, since the signs of activations cannot be predicted.
float choose(bool condition, float yes, float no) {
  const std::array<float, 2> both{no, yes};
  return both[condition ? 1 : 0];
}

void run_kernel(const Call& call) {
  const Unary function = *unary_function_of(call.node);
  call.context.pool.for_ranges(call.output().count(), 1, [&](int64_t begin, int64_t end) {
    call.context.kernels.unary(function, call.input(0).data<float>() + begin, end - begin,
                               call.output().data<float>() + begin);
  });
}

template <typename T, typename Result = T, typename Function>
void map_elements(const Call& call, Function function) {
  const T* x = call.input(0).data<T>();
  call.context.pool.for_ranges(call.output().count(), 1, [&](int64_t begin, int64_t end) {
    std::transform(x + begin, x + end, call.output().data<Result>() + begin, function);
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

void run_leaky_relu(const Call& call) {
  const float slope = alpha_of(call, kDefaultLeak);
  map_elements<float>(call, [=](float x) { return x * choose(x < 0, slope, 1); });
}

void run_prelu(const Call& call) {
  for_each_broadcast_run(call, [&](const StridedRun& run) {
    const float* x = call.input(0).data<float>() + run.first;
    const float* slope = call.input(1).data<float>() + run.offset[1];
    float* y = call.output().data<float>() + run.first;
    for (int64_t i = 0; i < run.count; ++i) {
      y[i] = x[i] * choose(x[i] < 0, slope[i * run.step[1]], 1);
    }
  });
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

void run_sign(const Call& call) {
  with_type(call.output().dtype(), [&]<typename T>(T) {
    map_elements<T>(
        call, [](T x) { return x == 0 || std::isnan(x) ? x : static_cast<T>(x > 0 ? 1 : -1); });
  });
}

template <typename T>
T negated(T x) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(0 - static_cast<uint64_t>(x));
  } else {
    return -x;
  }
}

void run_neg(const Call& call) {
  with_type(call.output().dtype(), [&]<typename T>(T) { map_elements<T>(call, negated<T>); });
}

void run_abs(const Call& call) {
  with_type(call.output().dtype(), [&]<typename T>(T) {
    map_elements<T>(call, [](T x) { return std::signbit(x) ? negated(x) : x; });
  });
}

template <auto Function>
void run_float(const Call& call) {
  map_elements<float>(call, [](float x) { return static_cast<float>(Function(x)); });
}

float reciprocal(float x) { return 1 / x; }
float softsign(float x) { return x / (1 + std::abs(x)); }
float round_even(float x) { return std::nearbyint(x); }
float floor_of(float x) { return std::floor(x); }
float ceiling_of(float x) { return std::ceil(x); }

void run_is_nan(const Call& call) {
  map_elements<float, uint8_t>(call, [](float x) { return std::isnan(x); });
}

void run_is_inf(const Call& call) {
  const bool negative = call.node.attributes.integer("detect_negative", 1) != 0;
  const bool positive = call.node.attributes.integer("detect_positive", 1) != 0;
  map_elements<float, uint8_t>(
      call, [=](float x) { return std::isinf(x) && (x < 0 ? negative : positive); });
}

void run_not(const Call& call) { map_elements<uint8_t>(call, std::logical_not<>()); }

void run_cast(const Call& call) { cast(call.context.pool, call.input(0), call.output()); }

constexpr auto signed_dtype = like_first<one_of<DType::kFloat32, DType::kFloat64, DType::kInt8,
                                                DType::kInt16, DType::kInt32, DType::kInt64>>;
constexpr auto test_dtype = gives<DType::kBool, one_of<DType::kFloat32>>;
constexpr auto not_dtype = like_first<one_of<DType::kBool>>;

DType gelu_dtype(const Inference& node) {
  choice_of<int>(node.node, "approximate", {"none", "tanh"});
  return float32_only(node);
}

DType cast_dtype(const Inference& node) {
  return dtype_from_onnx(node.node.attributes.integer("to"));
}

void cast_shapes(Inference& node) {
  shape_of_first(node);
  if (node.output().dtype == DType::kInt64) {
    node.output().elements = node.input(0).elements;
  }
}

}  // namespace

std::optional<Unary> unary_function_of(const Node& node) {
  if (node.op == "Gelu" && node.attributes.text("approximate", "none") == "tanh") {
    return Unary::kGeluTanh;
  }
  return operator_of(node).kernel_function;
}

std::string_view name_of(Unary function) {
  for (const Operator* op : all_operators()) {
    if (op->kernel_function == (function == Unary::kGeluTanh ? Unary::kGelu : function)) {
      return op->name;
    }
  }
  return "Identity";
}

void add_unary_operators(OperatorTable& table) {
  const auto add_kernel = [&](const char* name, Unary function, bool fused = false) {
    table.add(name, 1, 1, float32_only, shape_of_first, run_kernel,
              {.fused = fused, .is_elementwise = true, .kernel_function = function});
  };
  const auto add_float = [&](const char* name, void (*run)(const Call&),
                             const char* attributes = "") {
    table.add(name, 1, 1, float32_only, shape_of_first, run, elementwise(attributes));
  };
  add_kernel("Relu", Unary::kRelu);
  add_kernel("Tanh", Unary::kTanh);
  add_kernel("Sigmoid", Unary::kSigmoid);
  add_kernel("Exp", Unary::kExp);
  add_kernel("Erf", Unary::kErf);
  add_kernel("Sqrt", Unary::kSqrt);
  add_kernel("HardSwish", Unary::kHardSwish);
  add_kernel("Silu", Unary::kSilu, /*fused=*/true);
  add_kernel("CoarseGelu", Unary::kCoarseGelu, /*fused=*/true);
  add_float("Log", run_float<portable_log>);
  add_float("Sin", run_float<portable_sin>);
  add_float("Cos", run_float<portable_cos>);
  add_float("Tan", run_float<portable_tan>);
  add_float("Asin", run_float<portable_asin>);
  add_float("Acos", run_float<portable_acos>);
  add_float("Atan", run_float<portable_atan>);
  add_float("Sinh", run_float<portable_sinh>);
  add_float("Cosh", run_float<portable_cosh>);
  add_float("Asinh", run_float<portable_asinh>);
  add_float("Acosh", run_float<portable_acosh>);
  add_float("Atanh", run_float<portable_atanh>);
  add_float("Reciprocal", run_float<reciprocal>);
  add_float("Round", run_float<round_even>);
  add_float("Floor", run_float<floor_of>);
  add_float("Ceil", run_float<ceiling_of>);
  add_float("Softsign", run_float<softsign>);
  add_float("Softplus", run_softplus);
  add_float("Mish", run_mish);
  add_float("LeakyRelu", run_leaky_relu, "alpha");
  add_float("ThresholdedRelu", run_thresholded_relu, "alpha");
  add_float("Elu", run_elu, "alpha");
  add_float("Selu", run_selu, "alpha gamma");
  add_float("Celu", run_celu, "alpha");
  table.add("Gelu", 1, 1, gelu_dtype, shape_of_first, run_kernel,
            {.attributes = "approximate", .is_elementwise = true, .kernel_function = Unary::kGelu});
  table.add("PRelu", 2, 2, float32_only, prelu_shapes, run_prelu, elementwise());
  table.add("Sign", 1, 1, signed_dtype, shape_of_first, run_sign, elementwise());
  table.add("Neg", 1, 1, signed_dtype, shape_of_first, run_neg, elementwise());
  table.add("Abs", 1, 1, signed_dtype, shape_of_first, run_abs, elementwise());
  table.add("IsNaN", 1, 1, test_dtype, shape_of_first, run_is_nan, elementwise());
  table.add("IsInf", 1, 1, test_dtype, shape_of_first, run_is_inf,
            elementwise("detect_negative detect_positive"));
  table.add("Not", 1, 1, not_dtype, shape_of_first, run_not, elementwise());
  table.add("Cast", 1, 1, cast_dtype, cast_shapes, run_cast, elementwise("to"));
}

}  // namespace samebits
