#include "samebits/ops/cast.h"

#include "samebits/base/half.h"

namespace samebits {

namespace {

// Calls body(read), where read(i) gives element i as a C++ number.
template <typename Body>
void with_reader(const Tensor& input, Body body) {
  const auto* halves = input.data<uint16_t>();
  if (input.dtype() == DType::kFloat16) {
    body([halves](int64_t i) { return float_from_half(halves[i]); });
  } else if (input.dtype() == DType::kBFloat16) {
    body([halves](int64_t i) { return float_from_bfloat(halves[i]); });
  } else {
    with_type(input.dtype(), [&]<typename T>(T) {
      body([from = input.data<T>()](int64_t i) { return from[i]; });
    });
  }
}

void cast_range(const Tensor& input, int64_t begin, int64_t end, Tensor& output) {
  with_reader(input, [&](auto read) {
    const auto fill = [=](auto* to, auto convert_one) {
      for (int64_t i = begin; i < end; ++i) {
        to[i] = convert_one(read(i));
      }
    };
    if (output.dtype() == DType::kFloat16) {
      fill(output.data<uint16_t>(), [](auto x) { return half_from_float(static_cast<float>(x)); });
    } else if (output.dtype() == DType::kBFloat16) {
      fill(output.data<uint16_t>(),
           [](auto x) { return bfloat_from_float(static_cast<float>(x)); });
    } else if (output.dtype() == DType::kBool) {
      fill(output.data<uint8_t>(), [](auto x) { return x != 0; });
    } else {
      with_type(output.dtype(), [&]<typename To>(To) {
        fill(output.data<To>(), [](auto x) { return convert<To>(x); });
      });
    }
  });
}

}  // namespace

void cast(ThreadPool& pool, const Tensor& input, Tensor& output) {
  pool.for_ranges(input.count(), 1,
                  [&](int64_t begin, int64_t end) { cast_range(input, begin, end, output); });
}

Tensor cast(ThreadPool& pool, const Tensor& input, DType dtype) {
  if (input.dtype() == dtype) {
    return input;
  }
  Tensor output(dtype, input.shape());
  cast(pool, input, output);
  return output;
}

}  // namespace samebits
