// Element-wise operators of one input.
#include "samebits/nodes/unary.h"

#include <cmath>

#include "samebits/base/scalar_math.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/operator.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

OperatorProperties kernel_function(Unary function) {
  return {.is_elementwise = true, .kernel_function = function};
}

void run_kernel(const Call& call) {
  const Unary function = *unary_function_of(call.node);
  call.context.pool.for_ranges(call.output().count(), 1, [&](int64_t begin, int64_t end) {
    call.context.kernels.unary(function, call.input(0).data<float>() + begin, end - begin,
                               call.output().data<float>() + begin);
  });
}

template <typename T, typename Result, typename Function>
void transform(const Call& call, Function function) {
  const T* input = call.input(0).data<T>();
  call.context.pool.for_ranges(call.output().count(), 1, [&](int64_t begin, int64_t end) {
    std::transform(input + begin, input + end, call.output().data<Result>() + begin, function);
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
  with_type(call.output().dtype(), [&]<typename T>(T) { transform<T, T>(call, negated<T>); });
}

void run_abs(const Call& call) {
  with_type(call.output().dtype(), [&]<typename T>(T) {
    transform<T, T>(call, [](T x) { return std::signbit(x) ? negated(x) : x; });
  });
}

template <float (*Function)(float)>
void run_float(const Call& call) {
  transform<float, float>(call, [](float x) { return Function(x); });
}

float reciprocal(float x) { return 1 / x; }
float logarithm(float x) { return static_cast<float>(portable_log(x)); }
float round_even(float x) { return std::nearbyint(x); }
float round_down(float x) { return std::floor(x); }
float round_up(float x) { return std::ceil(x); }

void run_is_nan(const Call& call) {
  transform<float, uint8_t>(call, [](float x) { return std::isnan(x); });
}

void run_is_inf(const Call& call) {
  const bool negative = call.node.attributes.integer("detect_negative", 1) != 0;
  const bool positive = call.node.attributes.integer("detect_positive", 1) != 0;
  transform<float, uint8_t>(
      call, [=](float x) { return std::isinf(x) && (x < 0 ? negative : positive); });
}

void run_not(const Call& call) { transform<uint8_t, uint8_t>(call, std::logical_not<>()); }

void run_cast(const Call& call) { cast(call.context.pool, call.input(0), call.output()); }

DType signed_dtype(const Inference& node) {
  node.expect(0, {DType::kFloat32, DType::kFloat64, DType::kInt8, DType::kInt16, DType::kInt32,
                  DType::kInt64});
  return node.input(0).dtype;
}

DType test_dtype(const Inference& node) {
  float32_only(node);
  return DType::kBool;
}

DType not_dtype(const Inference& node) {
  node.expect(0, {DType::kBool});
  return DType::kBool;
}

DType gelu_dtype(const Inference& node) {
  const std::string_view form = node.node.attributes.text("approximate", "none");
  if (form != "none" && form != "tanh") {
    throw ValueError("approximate is '", form, "'; it must be none or tanh");
  }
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
  table.add("Relu", 1, 1, float32_only, shape_of_first, run_kernel, kernel_function(Unary::kRelu));
  table.add("Gelu", 1, 1, gelu_dtype, shape_of_first, run_kernel,
            {.attributes = "approximate", .is_elementwise = true, .kernel_function = Unary::kGelu});
  table.add("Tanh", 1, 1, float32_only, shape_of_first, run_kernel, kernel_function(Unary::kTanh));
  table.add("Sigmoid", 1, 1, float32_only, shape_of_first, run_kernel,
            kernel_function(Unary::kSigmoid));
  table.add("Exp", 1, 1, float32_only, shape_of_first, run_kernel, kernel_function(Unary::kExp));
  table.add("Erf", 1, 1, float32_only, shape_of_first, run_kernel, kernel_function(Unary::kErf));
  table.add("Sqrt", 1, 1, float32_only, shape_of_first, run_kernel, kernel_function(Unary::kSqrt));
  table.add("HardSwish", 1, 1, float32_only, shape_of_first, run_kernel,
            kernel_function(Unary::kHardSwish));
  table.add("Silu", 1, 1, float32_only, shape_of_first, run_kernel,
            {.fused = true, .is_elementwise = true, .kernel_function = Unary::kSilu});
  table.add("Log", 1, 1, float32_only, shape_of_first, run_float<logarithm>, elementwise());
  table.add("Reciprocal", 1, 1, float32_only, shape_of_first, run_float<reciprocal>, elementwise());
  table.add("Round", 1, 1, float32_only, shape_of_first, run_float<round_even>, elementwise());
  table.add("Floor", 1, 1, float32_only, shape_of_first, run_float<round_down>, elementwise());
  table.add("Ceil", 1, 1, float32_only, shape_of_first, run_float<round_up>, elementwise());
  table.add("Neg", 1, 1, signed_dtype, shape_of_first, run_neg, elementwise());
  table.add("Abs", 1, 1, signed_dtype, shape_of_first, run_abs, elementwise());
  table.add("IsNaN", 1, 1, test_dtype, shape_of_first, run_is_nan, elementwise());
  table.add("IsInf", 1, 1, test_dtype, shape_of_first, run_is_inf,
            elementwise("detect_negative detect_positive"));
  table.add("Not", 1, 1, not_dtype, shape_of_first, run_not, elementwise());
  table.add("Cast", 1, 1, cast_dtype, cast_shapes, run_cast, elementwise("to"));
}

}  // namespace samebits
