// Where instruction sets disagree by nature: NaN, the zeros' signs, ties, denormals and overflow.
#include <cfloat>
#include <cmath>

#include "samebits/ops/matmul/linear.h"
#include "support.h"

namespace samebits {

namespace {

constexpr float kEdges[] = {0.0F,         -0.0F,         0.5F,    -0.5F,    1.5F,     -1.5F,
                            2.5F,         -2.5F,         127.5F,  -128.5F,  65535.5F, 0x1p31F,
                            FLT_TRUE_MIN, -FLT_TRUE_MIN, FLT_MIN, -0x1p32F, FLT_MAX,  -FLT_MAX,
                            INFINITY,     -INFINITY,     NAN,     -NAN};

// Whole vectors, two at a time and singly, and a tail.
constexpr int64_t kCount = 55;

// The promise leaves out a NaN's sign and payload.
void add_floats(Digest& digest, std::vector<float> values) {
  std::replace_if(
      values.begin(), values.end(), [](float x) { return std::isnan(x); }, NAN);
  digest.add(Tensor::of(values));
}

void add_functions(const Kernels& kernels, const float* x, Digest& digest) {
  std::vector<float> y(kCount);
  for (const Unary function : {Unary::kRelu, Unary::kGelu, Unary::kGeluTanh, Unary::kTanh,
                               Unary::kSigmoid, Unary::kExp, Unary::kErf, Unary::kSqrt}) {
    kernels.unary(function, x, kCount, y.data());
    add_floats(digest, y);
  }
  for (const Binary function : {Binary::kAdd, Binary::kSub, Binary::kMul, Binary::kDiv}) {
    kernels.binary(function, x, 1, x, 0, kCount, y.data());
    add_floats(digest, y);
  }
  kernels.softmax(x, kCount, y.data());
  add_floats(digest, y);
  float low = x[0];
  float high = x[0];
  kernels.widen_range(x, kCount, false, &low, &high);
  add_floats(digest, {low, high, kernels.sum(x, kCount)});
}

void add_codes(const Kernels& kernels, const float* x, Digest& digest) {
  Tensor codes = Tensor::zeros(DType::kUInt16, {kCount});
  for (const RowScaling scaling : {RowScaling::kSymmetric, RowScaling::kAffine}) {
    const auto [scale, zero] = kernels.quantize_row(x, kCount, scaling, codes.data<uint8_t>());
    add_floats(digest, {scale, static_cast<float>(zero)});
    digest.add(codes);
  }
  const float one = 1;
  const Affine affine{&one, &one, false};
  for (const bool zero_first : {false, true}) {
    kernels.quantize(
        {x, kCount, affine, zero_first, INT8_MIN, INT8_MAX, CodeType::kInt8, codes.data()});
    digest.add(codes);
    kernels.quantize(
        {x, kCount, affine, zero_first, 0, UINT16_MAX, CodeType::kUInt16, codes.data()});
    digest.add(codes);
  }
}

std::string digest_of_pair(const Kernels& kernels, float most, float some) {
  std::vector<float> x(kCount, most);
  for (int64_t i = 1; i < kCount; i += 3) {
    x[i] = some;
  }
  Digest digest;
  add_functions(kernels, x.data(), digest);
  add_codes(kernels, x.data(), digest);
  return digest.hex();
}

TEST(EdgeValues, GiveThePortableBytesInEveryPairing) {
  for (const float most : kEdges) {
    for (const float some : kEdges) {
      const std::string expected = digest_of_pair(find_backend("portable"), most, some);
      for (const Kernels* kernels : usable_backends()) {
        EXPECT_EQ(digest_of_pair(*kernels, most, some), expected)
            << kernels->name << " with " << most << " and " << some;
      }
    }
  }
}

#if defined(__aarch64__)
uint64_t exchange_fpcr(uint64_t mode) {
  uint64_t before = 0;
  asm volatile("mrs %0, fpcr\n msr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
  return before;
}

TEST(EdgeValues, KeepDenormalsWhenAnArmHostFlushesThem) {
  constexpr uint64_t kFlushToZero = 1 << 24;
  const Tensor tiny = Tensor::filled(DType::kFloat32, {200, 1}, FLT_TRUE_MIN);
  const Tensor weight = Tensor::of(1.0F).reshaped({1, 1});
  const uint64_t before = exchange_fpcr(kFlushToZero);
  on_every_backend([&](const Context& context) {
    EXPECT_TRUE(Linear::from_float(context, weight, {})(context.pool, tiny).same_bytes(tiny));
  });
  EXPECT_EQ(exchange_fpcr(before), kFlushToZero);
}
#endif

}  // namespace

}  // namespace samebits
