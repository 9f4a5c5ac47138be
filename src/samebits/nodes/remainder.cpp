// Mod, whose result has the sign of the divisor or, with `fmod`, of the dividend.
#include <cmath>

#include "samebits/nodes/operator.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

template <typename T>
T truncated_remainder(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::fmod(a, b);  // exact, so the same everywhere
  } else {
    if (b == 0) {
      throw ValueError("the integer ", +a, " is divided by zero");
    }
    return std::cmp_equal(b, -1) ? T{0} : static_cast<T>(a % b);
  }
}

template <typename T>
T floored_remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  if (rest == 0) {
    return static_cast<T>(std::copysign(0.0, static_cast<double>(b)));
  }
  return (rest > 0) == (b > 0) ? rest : static_cast<T>(rest + b);
}

DType mod_dtype(const Inference& node) {
  if (const int64_t fmod = node.node.attributes.integer("fmod", 0); fmod != 0 && fmod != 1) {
    throw ValueError("fmod is ", fmod, "; it must be 0 or 1");
  }
  return find_operator("Div")->dtype(node);
}

void mod_shapes(Inference& node) { node.output().shape = broadcast(node.shape(0), node.shape(1)); }

void run_mod(const Call& call) {
  const bool truncates = call.node.attributes.integer("fmod", 0) != 0;
  const Tensor& a = call.input(0);
  const Tensor& b = call.input(1);
  Tensor& output = call.output();
  const std::initializer_list<Shape> strides{broadcast_strides(a.shape(), output.rank()),
                                             broadcast_strides(b.shape(), output.rank())};
  with_type(output.dtype(), [&]<typename T>(T) {
    const auto remainder = truncates ? truncated_remainder<T> : floored_remainder<T>;
    for_each_strided_run(call.context.pool, output.shape(), strides, [&](const StridedRun& run) {
      for (int64_t i = 0; i < run.count; ++i) {
        output.data<T>()[run.first + i] = remainder(a.data<T>()[run.offset[0] + i * run.step[0]],
                                                    b.data<T>()[run.offset[1] + i * run.step[1]]);
      }
    });
  });
}

}  // namespace

void add_remainder_operators(OperatorTable& table) {
  table.add("Mod", 2, 2, mod_dtype, mod_shapes, run_mod, elementwise("fmod"));
}

}  // namespace samebits
