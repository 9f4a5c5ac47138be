// Every kernel in the table, on every backend, at every length of tail.
#include <sys/mman.h>
#include <unistd.h>

#include <cfloat>

#include "samebits/ops/matmul/linear.h"
#include "support.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace samebits {

namespace {

// Floats that end where an unreadable page begins, so that an overrun faults.
class GuardedFloats {
 public:
  explicit GuardedFloats(const Tensor& values)
      : block_(static_cast<std::byte*>(
            mmap(nullptr, 2 * page_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
        tensor_(DType::kFloat32, values.shape(), block_ + page_ - values.bytes()) {
    mprotect(block_ + page_, page_, PROT_NONE);
    std::copy_n(values.data(), values.bytes(), tensor_.data());
  }
  ~GuardedFloats() { munmap(block_, 2 * page_); }
  GuardedFloats(const GuardedFloats&) = delete;
  GuardedFloats& operator=(const GuardedFloats&) = delete;

  float* data() { return tensor_.data<float>(); }
  const Tensor& tensor() const { return tensor_; }

 private:
  int64_t page_ = sysconf(_SC_PAGESIZE);
  std::byte* block_;
  Tensor tensor_;
};

std::string digest_of_row_kernels(const Kernels& kernels, int64_t count) {
  GuardedFloats x(seeded_uniform({count}, count, 5));
  GuardedFloats y(Tensor::zeros(DType::kFloat32, {count}));
  Digest digest;
  kernels.softmax(x.data(), count, y.data());
  digest.add(y.tensor());
  kernels.layer_norm(x.data(), 1, count, x.data(), x.data(), 1e-5F, y.data());
  digest.add(y.tensor());
  kernels.unary(Unary::kGelu, x.data(), count, y.data());
  digest.add(y.tensor());
  for (const Binary function : {Binary::kAdd, Binary::kSub, Binary::kMul, Binary::kDiv}) {
    kernels.binary(function, y.data(), 1, x.data(), count % 2, count, y.data());
    digest.add(y.tensor());
  }
  float low = 0;
  float high = 0;
  kernels.widen_range(x.data(), count, false, &low, &high);
  uint8_t* last_bytes = reinterpret_cast<uint8_t*>(y.data() + count) - count;
  digest.add(Tensor::of(std::vector{low, high, kernels.sum(x.data(), count)}));
  for (const RowScaling scaling : {RowScaling::kSymmetric, RowScaling::kAffine}) {
    const auto [scale, zero] = kernels.quantize_row(x.data(), count, scaling, last_bytes);
    digest.add(Tensor::of(std::vector{scale, static_cast<float>(zero)}));
    digest.add(y.tensor());
  }
  const auto [codes, code_squares, errors, error_squares, products] =
      kernels.fit_grid(x.data(), count, {0.5F, -4, 2, 15});
  digest.add(Tensor::of(std::vector{codes, code_squares, errors, error_squares, products}));

  const float inverse = 30;
  const float zero_point = 3;
  for (const CodeType type :
       {CodeType::kInt8, CodeType::kUInt8, CodeType::kInt16, CodeType::kUInt16}) {
    void* stored = last_bytes - (type >= CodeType::kInt16 ? count : 0);
    kernels.quantize({x.data(),
                      count,
                      {&inverse, &zero_point, false},
                      false,
                      type == CodeType::kInt8 || type == CodeType::kInt16 ? -128.0F : 0,
                      127,
                      type,
                      stored});
    GuardedFloats back(y.tensor());
    kernels.dequantize(stored, type, count, {x.data(), x.data(), true}, back.data());
    digest.add(back.tensor());
  }
  return digest.hex();
}

TEST(Kernels, AgreeAndStayInsideTheirArraysAtEveryLength) {
  for (int64_t count = 1; count <= 70; ++count) {
    const std::string expected = digest_of_row_kernels(find_backend("portable"), count);
    for (const Kernels* kernels : usable_backends()) {
      EXPECT_EQ(digest_of_row_kernels(*kernels, count), expected)
          << kernels->name << " at " << count;
    }
  }
}

TEST(Kernels, SumIgnoresZerosOnEitherSide) {
  const Tensor x = seeded_uniform({100}, 1, 1);
  for (const Kernels* kernels : usable_backends()) {
    for (int64_t before = 0; before < 40; ++before) {
      std::vector<float> padded(before + 100 + before / 3);
      std::copy_n(x.data<float>(), 100, padded.begin() + before);
      EXPECT_EQ(kernels->sum(padded.data(), std::ssize(padded)),
                kernels->sum(x.data<float>(), 100));
    }
  }
}

TEST(Kernels, PeaksCountTheirOperations) {
  for (const Kernels* kernels : usable_backends()) {
    EXPECT_GT(kernels->int8_peak(1), 0);
    EXPECT_EQ(kernels->int8_peak(3), 3 * kernels->int8_peak(1));
  }
}

#if defined(__x86_64__)
TEST(Kernels, KeepDenormalsWhenTheHostFlushesThem) {
  constexpr unsigned kFlushToZero = 0x8040;
  const Tensor x = Tensor::filled(DType::kFloat32, {200, 1}, FLT_TRUE_MIN);
  const Tensor one = Tensor::filled(DType::kFloat32, {1, 1}, 1.0F);
  const unsigned before = _mm_getcsr();
  _mm_setcsr(before | kFlushToZero);
  on_every_backend([&](const Context& context) {
    EXPECT_TRUE(Linear::from_float(context, one, {})(context.pool, x).same_bytes(x));
    EXPECT_EQ(_mm_getcsr() & kFlushToZero, kFlushToZero);
  });
  _mm_setcsr(before);
}
#endif

}  // namespace

}  // namespace samebits
