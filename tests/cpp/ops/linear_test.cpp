#include "samebits/ops/matmul/linear.h"

#include <atomic>
#include <cmath>

#include "samebits/ops/cast.h"
#include "samebits/ops/quantize.h"
#include "support.h"

namespace samebits {

namespace {

// docs/numerics.md, one element at a time.
Tensor dynamic_linear_by_definition(const Tensor& x, const QTensor& weight, const Tensor& bias,
                                    RowScaling scaling) {
  const int64_t rows = x.shape()[0];
  const int64_t depth = x.shape()[1];
  const int64_t columns = weight.shape()[0];
  const Tensor codes = weight.codes();
  Tensor y(DType::kFloat32, {rows, columns});
  for (int64_t row = 0; row < rows; ++row) {
    const std::span values(x.data<float>() + row * depth, depth);
    float low = 0;
    float high = 0;
    for (const float value : values) {
      low = std::min(low, value);
      high = std::max(high, value);
    }
    const bool is_affine = scaling == RowScaling::kAffine;
    const float exact = is_affine ? (high - low) / 255 : std::max(high, -low) / 127.5F;
    const float scale = exact < 0x1p-126F ? 1 : exact;
    const int64_t zero = is_affine ? std::llrint(-low / scale) : 128;
    for (int64_t column = 0; column < columns; ++column) {
      int64_t sum = 0;
      for (int64_t k = 0; k < depth; ++k) {
        const int64_t code =
            std::clamp<int64_t>(std::llrint(values[k] * (1 / scale)), -zero, 255 - zero);
        sum +=
            code * (codes.integer_at(column * depth + k) - weight.zero_point().integer_at(column));
      }
      y.data<float>()[row * columns + column] =
          static_cast<float>(sum) * (scale * weight.scale().data<float>()[column]) +
          bias.data<float>()[column];
    }
  }
  return y;
}

void expect_exact(const Tensor& x, const Tensor& weight, const char* dtype = "int8",
                  int32_t zero_point = 0) {
  ThreadPool pool(1);
  const int64_t columns = weight.shape()[0];
  const Tensor scales = Tensor::filled(DType::kFloat32, {columns}, 1 / 128.0F);
  const Quantization quantization(format_named(dtype), {weight.shape(), {0, {}}}, scales,
                                  Tensor::filled(DType::kInt32, {}, zero_point));
  const QTensor q = quantize({default_backend(), pool}, weight, quantization);
  const Tensor bias = seeded_uniform({columns}, 3, 1);
  for (const RowScaling scaling : {RowScaling::kSymmetric, RowScaling::kAffine}) {
    const Tensor expected = dynamic_linear_by_definition(x, q, bias, scaling);
    on_every_backend([&](const Context& context) {
      EXPECT_TRUE(
          Linear::from_quantized(context, q, bias, scaling)(context.pool, x).same_bytes(expected))
          << x.shape() << weight.shape();
    });
  }
}

TEST(Linear, Int8FollowsTheDefinitionOnFullRangeDataAtEveryTileEdge) {
  for (int64_t size = 1; size <= 70; ++size) {
    expect_exact(seeded_uniform({size, 71 - size}, size, 3),
                 seeded_uniform({size * 7 % 131, 71 - size}, 2, 1));
  }
  expect_exact(seeded_uniform({131, 300}, 1, 3), seeded_uniform({200, 300}, 2, 1));
}

TEST(Linear, Int8DoesNotSaturateWhenEveryProductIsExtreme) {
  for (const float x : {-1.0F, 1.0F}) {
    // 65/128 is the smallest weight whose pairs overflow int16; 64/128 is the largest that fits.
    for (const float w : {-1.0F, 1.0F, 0.5F, -0.5F, 65 / 128.0F, -65 / 128.0F}) {
      expect_exact(Tensor::filled(DType::kFloat32, {9, 64}, x),
                   Tensor::filled(DType::kFloat32, {17, 64}, w));
    }
  }
}

// Equal elements meet the bound that lets AVX2 sum in 16 bits, so these cross it from both sides.
TEST(Linear, Int8IsExactWhereShortSumsJustFitIn16Bits) {
  for (const int w : {-128, -127, -64, -33, 16, 32, 45, 64, 127}) {
    Tensor x(DType::kFloat32, {255, 80});
    for (int64_t i = 0; i < x.count(); ++i) {
      const int64_t code = i / 80 - 127;
      x.data<float>()[i] =
          i % 80 == 79 ? 127.5F : static_cast<float>(i % 80 < 48 ? code : code % 7);
    }
    expect_exact(x, Tensor::filled(DType::kFloat32, {2, 80}, static_cast<float>(w) / 128));
  }
}

// The higher the power, the fewer large codes, as in real activations.
TEST(Linear, Int8IsExactOnCodesOfAnySparseness) {
  const auto raised = [](Tensor tensor, int power, bool keeps_sign) {
    for (float& value : std::span(tensor.data<float>(), tensor.count())) {
      const auto size = static_cast<float>(std::pow(std::abs(value), power));
      value = keeps_sign ? std::copysign(size, value) : size;
    }
    return tensor;
  };
  for (const int power : {2, 4, 9, 30}) {
    for (const bool keeps_sign : {true, false}) {
      expect_exact(raised(seeded_uniform({67, 208}, power, 1), power, keeps_sign),
                   raised(seeded_uniform({19, 208}, 2, 1), 1 + power % 3, keeps_sign));
    }
  }
}

TEST(Linear, Int8SumsBeyondInt32) {
  expect_exact(Tensor::filled(DType::kFloat32, {2, 140001}, -1.0F),
               Tensor::filled(DType::kFloat32, {3, 140001}, -1.0F));
  expect_exact(seeded_uniform({9, 70000}, 1, 1), seeded_uniform({2, 70000}, 2, 1));
}

TEST(Linear, Int8TakesZeroPointsNarrowCodesAndEmptyDepth) {
  const Tensor x = seeded_uniform({70, 50}, 1, 3);
  const Tensor weight = seeded_uniform({150, 50}, 2, 1);
  expect_exact(x, weight, "uint8", 3);
  expect_exact(x, weight, "uint8", 128);
  expect_exact(x, weight, "int8", -128);
  expect_exact(x, weight, "uint4", 8);
  expect_exact(Tensor(DType::kFloat32, {3, 0}), Tensor(DType::kFloat32, {5, 0}));
}

TEST(Linear, ASmallLayerGivesMostOf64ThreadsAPartAndCoversEachOutputOnce) {
  constexpr int64_t kRows = 128;
  constexpr int64_t kColumns = 384;
  ThreadPool pool(64);
  std::atomic<int> parts = 0;
  std::vector<int> covered(kRows * kColumns);
  for_each_product_part(pool, kRows, 384, kColumns, [&](const ProductPart& part) {
    ++parts;
    const auto [column, columns] = part.columns_of(kColumns);
    for (int64_t i = 0; i < part.rows * columns; ++i) {
      ++covered[(part.row + i / columns) * kColumns + column + i % columns];
    }
  });
  EXPECT_GE(parts, 48);
  EXPECT_EQ(covered, std::vector<int>(covered.size(), 1));
}

TEST(Linear, FloatIsOneAscendingChainOfFusedMultiplyAdds) {
  for (int64_t rows = 1; rows <= 70; rows += 3) {
    const int64_t depth = 75 - rows;
    const int64_t columns = rows * 11 % 140;
    const Tensor x = seeded_uniform({rows, depth}, 1, 1);
    const Tensor weight = seeded_uniform({columns, depth}, 2, 1);
    Tensor expected = Tensor::zeros(DType::kFloat32, {rows, columns});
    for (int64_t i = 0; i < rows * columns; ++i) {
      float& sum = expected.data<float>()[i];
      for (int64_t k = 0; k < depth; ++k) {
        sum = std::fma(x.data<float>()[i / columns * depth + k],
                       weight.data<float>()[i % columns * depth + k], sum);
      }
    }
    on_every_backend([&](const Context& context) {
      EXPECT_TRUE(Linear::from_float(context, weight, {})(context.pool, x).same_bytes(expected));
    });
  }
}

}  // namespace

}  // namespace samebits
