// Element-wise operators of two or three broadcast inputs.
#include <cmath>

#include "samebits/base/scalar_math.h"
#include "samebits/nodes/rules.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

// Integers wrap: they are combined as uint64, where C++ defines that.
template <typename Operation>
struct Wrapping {
  template <typename T>
  T operator()(T a, T b) const {
    using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    return static_cast<T>(Operation()(static_cast<Wide>(a), static_cast<Wide>(b)));
  }
};

struct Divide {
  template <typename T>
  T operator()(T a, T b) const {
    if constexpr (std::is_integral_v<T>) {
      if (b == 0) {
        throw ValueError("the integer ", +a, " is divided by zero");
      }
      if (std::cmp_equal(b, -1)) {
        return Wrapping<std::minus<>>()(T{0}, a);
      }
    }
    return static_cast<T>(a / b);
  }
};

// The remainder with the sign of the dividend.
struct TruncatedRemainder {
  template <typename T>
  T operator()(T a, T b) const {
    if constexpr (std::is_floating_point_v<T>) {
      return std::fmod(a, b);  // exact, so the same everywhere
    } else {
      return Wrapping<std::minus<>>()(a, Wrapping<std::multiplies<>>()(Divide()(a, b), b));
    }
  }
};

// The remainder with the sign of the divisor.
struct FlooredRemainder {
  template <typename T>
  T operator()(T a, T b) const {
    const T rest = TruncatedRemainder()(a, b);
    if (rest == 0) {
      return static_cast<T>(std::copysign(0.0, static_cast<double>(b)));
    }
    return (rest > 0) == (b > 0) ? rest : static_cast<T>(rest + b);
  }
};

struct Power {
  template <typename T>
  T operator()(T a, T b) const {
    return convert<T>(portable_pow(static_cast<double>(a), static_cast<double>(b)));
  }
};

// A NaN on either side wins.
template <typename Beats>
struct Extreme {
  template <typename T>
  T operator()(T a, T b) const {
    return Beats()(a, b) || std::isnan(a) ? a : b;
  }
};

template <typename Operation, typename T>
void apply_run(const Call& call, const StridedRun& run) {
  using Result =
      std::conditional_t<std::is_same_v<decltype(Operation()(T{}, T{})), bool>, uint8_t, T>;
  const T* a = call.input(0).data<T>() + run.offset[0];
  const T* b = call.input(1).data<T>() + run.offset[1];
  Result* output = call.output().data<Result>() + run.first;
  const auto step = run.step;
  for (int64_t i = 0, count = run.count; i < count; ++i) {
    output[i] = Operation()(a[i * step[0]], b[i * step[1]]);
  }
}

template <typename Operation>
void run_binary(const Call& call) {
  void (*apply)(const Call&, const StridedRun&) = nullptr;
  with_type(call.input(0).dtype(), [&]<typename T>(T) { apply = apply_run<Operation, T>; });
  for_each_broadcast_run(call, [&](const StridedRun& run) { apply(call, run); });
}

template <Binary Kernel, typename Operation>
void run_arithmetic(const Call& call) {
  if (call.output().dtype() != DType::kFloat32) {
    run_binary<Operation>(call);
    return;
  }
  for_each_broadcast_run(call, [&](const StridedRun& run) {
    call.context.kernels.binary(Kernel, call.input(0).data<float>() + run.offset[0], run.step[0],
                                call.input(1).data<float>() + run.offset[1], run.step[1], run.count,
                                call.output().data<float>() + run.first);
  });
}

void run_mod(const Call& call) {
  const bool truncates = call.node.attributes.integer("fmod", 0) != 0;
  (truncates ? run_binary<TruncatedRemainder> : run_binary<FlooredRemainder>)(call);
}

void run_where(const Call& call) {
  with_storage(call.output().dtype(), [&]<typename T>(T) {
    for_each_broadcast_run(call, [&](const StridedRun& run) {
      const uint8_t* condition = call.input(0).data<uint8_t>() + run.offset[0];
      const T* yes = call.input(1).data<T>() + run.offset[1];
      const T* no = call.input(2).data<T>() + run.offset[2];
      T* output = call.output().data<T>() + run.first;
      for (int64_t i = 0; i < run.count; ++i) {
        output[i] = condition[i * run.step[0]] != 0 ? yes[i * run.step[1]] : no[i * run.step[2]];
      }
    });
  });
}

constexpr auto comparison_dtype = gives<DType::kBool, computable, as_first>;
constexpr auto logic_dtype = like_first<one_of<DType::kBool>, as_first>;

DType number_dtype(const Inference& node) {
  comparison_dtype(node);
  if (node.input(0).dtype == DType::kBool) {
    throw TypeError("its inputs are bool, and must be numbers");
  }
  return node.input(0).dtype;
}

DType mod_dtype(const Inference& node) {
  if (const int64_t fmod = node.node.attributes.integer("fmod", 0); fmod != 0 && fmod != 1) {
    throw ValueError("fmod is ", fmod, "; it must be 0 or 1");
  }
  return number_dtype(node);
}

DType where_dtype(const Inference& node) {
  node.expect(0, {DType::kBool});
  node.expect(2, {node.input(1).dtype});
  return node.input(1).dtype;
}

// Follows arithmetic on shapes, which is done in int64.
template <Dim (*Combine)(const Dims&)>
void track_elements(Inference& node) {
  broadcast_shapes(node);
  for (size_t index = 0; index < node.input_count(); ++index) {
    if (!node.input(index).elements || node.input(1).dtype != DType::kInt64) {
      return;
    }
  }
  Dims& result = node.output().elements.emplace();
  for (int64_t i = 0; i < product(*node.output().shape).value(); ++i) {
    Dims operands;
    for (size_t index = 0; index < node.input_count(); ++index) {
      const Dims& elements = *node.input(index).elements;
      operands.push_back(elements[elements.size() == 1 ? 0 : i]);
    }
    try {
      result.push_back(Combine(operands));
    } catch (const ValueError&) {
      result.push_back(Dim::unknown());  // it wraps when it runs
    }
  }
}

Dim add_dims(const Dims& x) { return x[0] + x[1]; }
Dim subtract_dims(const Dims& x) { return x[0] + x[1] * -1; }
Dim multiply_dims(const Dims& x) { return x[0] * x[1]; }
Dim divide_dims(const Dims& x) { return exact_quotient(x[0], x[1]); }

Dim compare_dims(const Dims& x) {
  if (x[0].is_unknown() || x[1].is_unknown()) {
    return Dim::unknown();
  }
  const auto differs = [](const Dim& constant, const Dim& other) {
    return constant.is_constant() &&
           (other.is_constant() || (constant.value() < 0 && other.is_never_negative()));
  };
  if (x[0] == x[1]) {
    return 1;
  }
  return differs(x[0], x[1]) || differs(x[1], x[0]) ? 0 : Dim::unknown();
}

Dim select_dims(const Dims& x) {
  if (!x[0].is_constant()) {
    return Dim::unknown();
  }
  return x[0].value() != 0 ? x[1] : x[2];
}

}  // namespace

void add_arithmetic_operators(OperatorTable& table) {
  const OperatorProperties also_on_codes{.is_elementwise = true, .combines_codes = true};
  table.add("Add", 2, 2, number_dtype, track_elements<add_dims>,
            run_arithmetic<Binary::kAdd, Wrapping<std::plus<>>>, also_on_codes);
  table.add("Mul", 2, 2, number_dtype, track_elements<multiply_dims>,
            run_arithmetic<Binary::kMul, Wrapping<std::multiplies<>>>, also_on_codes);
  table.add("Sub", 2, 2, number_dtype, track_elements<subtract_dims>,
            run_arithmetic<Binary::kSub, Wrapping<std::minus<>>>, elementwise());
  table.add("Div", 2, 2, number_dtype, track_elements<divide_dims>,
            run_arithmetic<Binary::kDiv, Divide>, elementwise());
  table.add("Equal", 2, 2, comparison_dtype, track_elements<compare_dims>,
            run_binary<std::equal_to<>>, elementwise());
  table.add("Where", 3, 3, where_dtype, track_elements<select_dims>, run_where, elementwise());
  table.add("Mod", 2, 2, mod_dtype, broadcast_shapes, run_mod, elementwise("fmod"));
  const auto add = [&](const char* name, DType (*dtype)(const Inference&),
                       void (*run)(const Call&)) {
    table.add(name, 2, 2, dtype, broadcast_shapes, run, elementwise());
  };
  add("Pow", number_dtype, run_binary<Power>);
  add("Max", number_dtype, run_arithmetic<Binary::kMax, Extreme<std::greater<>>>);
  add("Min", number_dtype, run_arithmetic<Binary::kMin, Extreme<std::less<>>>);
  add("Less", comparison_dtype, run_binary<std::less<>>);
  add("LessOrEqual", comparison_dtype, run_binary<std::less_equal<>>);
  add("Greater", comparison_dtype, run_binary<std::greater<>>);
  add("GreaterOrEqual", comparison_dtype, run_binary<std::greater_equal<>>);
  add("And", logic_dtype, run_binary<std::logical_and<>>);
  add("Or", logic_dtype, run_binary<std::logical_or<>>);
  add("Xor", logic_dtype, run_binary<std::not_equal_to<>>);
}

}  // namespace samebits
