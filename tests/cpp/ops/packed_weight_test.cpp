// Products with weights of every format, against the arithmetic of docs/numerics.md.
#include "samebits/ops/matmul/packed_weight.h"

#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/base/mix.h"
#include "samebits/formats/block_parts.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/conv/convolution.h"
#include "samebits/ops/matmul/linear.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"
#include "support.h"

namespace samebits {

namespace {

using Tiling = std::optional<InputTiles>;

Context any_context() {
  static ThreadPool pool(1);
  return {default_backend(), pool};
}

// Calls body(context) for every backend, on three threads.
template <typename Body>
void on_each_backend(Body body) {
  ThreadPool pool(3);
  for (const Kernels* kernels : usable_backends()) {
    SCOPED_TRACE(kernels->name);
    body(Context{*kernels, pool});
  }
}

std::vector<const Format*> integer_weight_formats() {
  std::vector<const Format*> formats;
  for (const Format& format : all_formats()) {
    if (format.is_integer() && format.bits <= 8) {
      formats.push_back(&format);
    }
  }
  return formats;
}

Tensor random_codes(const Format& format, const Shape& shape, uint64_t seed) {
  Tensor codes(format.unpacked, shape);
  for (int64_t i = 0; i < codes.count(); ++i) {
    codes.data<uint8_t>()[i] =
        static_cast<uint8_t>(format.lowest + (mix(mix(seed) + i) >> (64 - format.bits)));
  }
  return codes;
}

// The seed also picks the scales' dtype, and whether there are zero points. Half the scales are
// negative.
QTensor random_qtensor(const Format& format, const Grouping& grouping, uint64_t seed) {
  const Context context = any_context();
  const Tensor values = seeded_uniform(grouping.parameter_shape(), seed, 0.1F);
  constexpr std::array kDTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  const Quantization quantization = Quantization::as_stored(
      format, grouping, cast(context.pool, values, kDTypes[seed % 3]),
      seed % 2 == 0 ? random_codes(format, values.shape(), seed) : Tensor());
  return from_codes(context, random_codes(format, grouping.shape(), seed + 1), quantization);
}

Linear layer_of(const Context& context, const QTensor& weight, Tiling input, int output_axis = 0) {
  return {std::make_shared<PackedWeight>(context, weight, output_axis, input), nullptr};
}

Tensor run_on_codes(const Context& context, const Linear& layer, const QTensor& x) {
  Tensor y(DType::kFloat32, {x.shape()[0], layer.columns()});
  const LinearTarget target{&layer, Unary::kIdentity, nullptr, y.data<float>()};
  Linear::run(context.pool, x, {&target, 1});
  return y;
}

int64_t group_at(const QTensor& q, int64_t row, int64_t k) {
  const int64_t tile_size = q.granularity().tile_size.value_or(INT64_MAX);
  return row % q.grouping().channels() * ceil_div(q.shape()[1], tile_size) + k / tile_size;
}

// x in tiles of int8 codes, by the dynamic layer's rule.
QTensor quantized_by_definition(const Tensor& x, const InputTiles& input) {
  const int64_t depth = x.shape()[1];
  const Grouping grouping(x.shape(), {0, input.tile_size > 0 ? input.tile_size : depth});
  Tensor codes(DType::kInt8, x.shape());
  Tensor scales(DType::kFloat32, grouping.parameter_shape());
  Tensor zero_points(DType::kInt32, grouping.parameter_shape());
  for (int64_t group = 0; group < grouping.groups(); ++group) {
    const GroupElements tile = grouping.elements_of(group);
    const float* values = x.data<float>() + tile.first;
    const float low = std::min(0.0F, *std::min_element(values, values + tile.run_length));
    const float high = std::max(0.0F, *std::max_element(values, values + tile.run_length));
    const bool is_affine = input.scaling == RowScaling::kAffine;
    const float scale = is_affine ? (high - low) / 255 : std::max(high, -low) / 127.5F;
    const int64_t zero_point = is_affine ? std::llrint(-low / scale) - 128 : 0;
    for (int64_t k = 0; k < tile.run_length; ++k) {
      codes.data<int8_t>()[tile.first + k] = static_cast<int8_t>(
          std::clamp<int64_t>(std::llrint(values[k] * (1 / scale)) + zero_point, -128, 127));
    }
    scales.data<float>()[group] = scale;
    zero_points.data<int32_t>()[group] = static_cast<int32_t>(zero_point);
  }
  return {Quantization::as_stored(format_of(DType::kInt8), grouping, scales, zero_points), codes};
}

// Each tile's exact sum, and one chain of fused multiply-adds from `start`.
Tensor product_by_definition(const QTensor& x, const QTensor& weight, float start) {
  const int64_t depth = x.shape()[1];
  const int64_t columns = weight.shape()[0];
  const int64_t tile_size = x.granularity().tile_size.value_or(depth);
  const Tensor left = cast(any_context().pool, x.codes(), DType::kInt32);
  const Tensor right = cast(any_context().pool, weight.codes(), DType::kInt32);
  Tensor y = Tensor::filled(DType::kFloat32, {x.shape()[0], columns}, start);
  for (int64_t i = 0; i < y.count(); ++i) {
    const int32_t* a = left.data<int32_t>() + i / columns * depth;
    const int32_t* b = right.data<int32_t>() + i % columns * depth;
    for (int64_t first = 0; first < depth; first += tile_size) {
      const int64_t a_group = group_at(x, i / columns, first);
      const int64_t b_group = group_at(weight, i % columns, first);
      const int64_t a_zero = x.zero_point_of(a_group);
      const int64_t b_zero = weight.zero_point_of(b_group);
      int64_t sum = 0;
      for (int64_t k = first; k < depth && k < first + tile_size; ++k) {
        sum += (a[k] - a_zero) * (b[k] - b_zero);
      }
      float& total = y.data<float>()[i];
      total =
          std::fma(static_cast<float>(sum), x.scale_of(a_group) * weight.scale_of(b_group), total);
    }
  }
  return y;
}

Tensor product_by_definition(const Tensor& x, const Tensor& weight) {
  const int64_t depth = x.shape()[1];
  const int64_t columns = weight.shape()[0];
  Tensor y = Tensor::zeros(DType::kFloat32, {x.shape()[0], columns});
  for (int64_t i = 0; i < y.count(); ++i) {
    const float* a = x.data<float>() + i / columns * depth;
    const float* b = weight.data<float>() + i % columns * depth;
    for (int64_t k = 0; k < depth; ++k) {
      y.data<float>()[i] = std::fma(a[k], b[k], y.data<float>()[i]);
    }
  }
  return y;
}

Tensor product_by_definition(const QTensor& x, const BlockParts& weight) {
  const int64_t depth = x.shape()[1];
  const int64_t columns = weight.codes.shape()[0];
  const int64_t size = weight.format.group_size;
  const std::vector<float> meanings = weight.format.blocks->meanings();
  const Tensor left = cast(any_context().pool, x.codes(), DType::kInt32);
  Tensor y = Tensor::filled(DType::kFloat32, {x.shape()[0], columns}, -0.0F);
  for (int64_t i = 0; i < y.count(); ++i) {
    const int32_t* a = left.data<int32_t>() + i / columns * depth;
    const uint8_t* b = weight.codes.data<uint8_t>() + i % columns * depth;
    for (int64_t first = 0; first < depth; first += size) {
      const int64_t a_group = group_at(x, i / columns, first);
      const int64_t b_group = (i % columns * depth + first) / size;
      int64_t inputs = 0;
      int64_t products = 0;
      for (int64_t k = first; k < first + size; ++k) {
        inputs += a[k];
        products += int64_t{a[k]} * static_cast<int64_t>(meanings[b[k]]);
      }
      const auto sum = static_cast<float>(products);
      const float scale = weight.scale_of(b_group);
      float& total = y.data<float>()[i];
      total = weight.minimums ? std::fma(std::fma(weight.minimum_of(b_group),
                                                  static_cast<float>(inputs), sum * scale),
                                         x.scale_of(a_group), total)
                              : std::fma(sum, x.scale_of(a_group) * scale, total);
    }
  }
  return y;
}

// Compares the product of each number of x's first rows that has a path of its own, and every row
// of the weight as it is read back.
void expect_exact_product(const Tensor& x, const QTensor& weight, Tiling input) {
  SCOPED_TRACE(concat(weight.format().name, " of ", weight.shape(), " in tiles of ",
                      weight.granularity().tile_size.value_or(0), " and ",
                      input ? input->tile_size : -1));
  const Tensor values = dequantize(any_context(), weight);
  const Tensor expected = [&] {
    if (!input) {
      return product_by_definition(x, values);
    }
    const QTensor codes = quantized_by_definition(x, *input);
    return weight.format().blocks != nullptr ? product_by_definition(codes, BlockParts(weight))
                                             : product_by_definition(codes, weight, -0.0F);
  }();
  on_each_backend([&](const Context& context) {
    const Linear layer = layer_of(context, weight, input);
    for (const int64_t rows : {int64_t{1}, int64_t{2}, x.shape()[0]}) {
      const Tensor y = layer(context.pool, Tensor(x.dtype(), {rows, layer.depth()}, x.data()));
      EXPECT_TRUE(y.same_bytes({y.dtype(), y.shape(), expected.data()})) << rows << " rows";
    }
    Tensor read(DType::kFloat32, weight.shape());
    for (int64_t row = 0; row < layer.columns(); ++row) {
      layer.weight().read_row(row, read.data<float>() + row * layer.depth());
    }
    EXPECT_TRUE(read.same_bytes(values));
  });
}

TEST(PackedWeight, EveryIntegerFormatFollowsTheDefinitionBesideEveryInput) {
  constexpr RowScaling kAffine = RowScaling::kAffine;
  const std::vector<std::pair<Granularity, Tiling>> cases{
      {{0, 32}, InputTiles{32}},  {{0, 96}, InputTiles{32}},
      {{0, {}}, InputTiles{32}},  {{0, 64}, InputTiles{32, kAffine}},
      {{0, 64}, InputTiles{64}},  {{0, 14}, InputTiles{7, kAffine}},
      {{0, {}}, InputTiles{}},    {{}, InputTiles{0, kAffine}},
      {{{}, 20}, InputTiles{20}}, {{0, 32}, std::nullopt},
      {{0, 7}, std::nullopt},     {{0, {}}, std::nullopt},
      {{}, std::nullopt}};
  uint64_t seed = 0;
  for (const Format* format : integer_weight_formats()) {
    for (const auto& [granularity, input] : cases) {
      const auto depth = static_cast<int64_t>(97 + ++seed * 7 % 64);
      const auto columns = static_cast<int64_t>(1 + seed * 13 % 83);
      expect_exact_product(seeded_uniform({7, depth}, seed, 3),
                           random_qtensor(*format, {{columns, depth}, granularity}, seed), input);
    }
  }
}

// More rows than a block, more columns than a strip, and more groups than are unpacked at once.
TEST(PackedWeight, LargeProductsFollowTheDefinition) {
  const Format& format = format_named("uint6");
  for (const Tiling& input : {Tiling(InputTiles{32}), Tiling(InputTiles{64}), Tiling()}) {
    expect_exact_product(seeded_uniform({67, 128}, 1, 3),
                         random_qtensor(format, {{200, 128}, {0, 64}}, 2), input);
    expect_exact_product(seeded_uniform({3, 1100}, 1, 3),
                         random_qtensor(format, {{17, 1100}, {0, 64}}, 3), input);
  }
  expect_exact_product(seeded_uniform({2, 70001}, 1, 3),
                       random_qtensor(format, {{2, 70001}, {0, {}}}, 4), InputTiles{});
}

TEST(PackedWeight, NarrowSumsDoNotOverflowWhenEveryProductIsExtreme) {
  for (const Format* format : integer_weight_formats()) {
    const Grouping grouping({17, 64}, {0, 32});
    const Tensor ones = Tensor::filled(DType::kFloat32, grouping.parameter_shape(), 1.0F);
    for (const int64_t code : {format->lowest, format->highest}) {
      const QTensor weight =
          from_codes(any_context(), Tensor::filled(DType::kInt64, grouping.shape(), code),
                     Quantization::as_stored(*format, grouping, ones));
      for (const float x : {-127.5F, 127.5F}) {
        expect_exact_product(Tensor::filled(DType::kFloat32, {5, 64}, x), weight, InputTiles{32});
      }
    }
  }
}

TEST(PackedWeight, BlocksFollowTheDefinitionAlsoWhenEveryProductIsExtreme) {
  uint64_t seed = 0;
  for (const char* name :
       {"q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"}) {
    const Format& format = format_named(name);
    const Shape shape{static_cast<int64_t>(60 + ++seed), 512};
    Tensor bytes = random_codes(format_named("uint8"), {format.bytes_for(shape.count())}, seed);
    BlockParts parts(matrix_of_blocks(format, shape, bytes));
    for (Tensor* halves : {&parts.scales, &parts.minimums}) {
      if (*halves) {
        const Tensor values = seeded_uniform(halves->shape(), ++seed, 0.1F);
        *halves = cast(any_context().pool, values, DType::kFloat16);
      }
    }
    for (const Tiling& input : {Tiling(InputTiles{32}), Tiling()}) {
      expect_exact_product(seeded_uniform({7, 512}, seed, 3), parts.joined(), input);
    }
    for (const int64_t code : {int64_t{0}, format.blocks->code_format.highest}) {
      std::fill_n(parts.codes.data<uint8_t>(), shape.count(), code);
      const Tensor lowest = Tensor::filled(DType::kFloat32, {3, 512}, -127.5F);
      expect_exact_product(lowest, parts.joined(), InputTiles{32});
    }
  }
}

TEST(PackedWeight, SixteenBitFloatsGiveTheBytesOfWideningFirst) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    for (const int64_t rows : {3, 4, 5, 6, 7, 66}) {
      const Tensor weight = cast(any_context().pool, seeded_uniform({60 + rows, 37}, 1, 1), dtype);
      expect_exact_product(seeded_uniform({rows, 37}, 2, 3), QTensor::of_floats(weight), {});
    }
  }
}

TEST(PackedWeight, EitherAxisMayBeTheOutputs) {
  const Tensor x = seeded_uniform({3, 50}, 1, 3);
  for (const Format* format : integer_weight_formats()) {
    const QTensor weight = random_qtensor(*format, {{35, 50}, {0, {}}}, format->bits);
    Tensor codes(format->unpacked, {50, 35});
    transpose(any_context().pool, weight.codes(), {1, 0}, codes);
    const QTensor transposed =
        from_codes(any_context(), codes,
                   Quantization::as_stored(*format, {codes.shape(), {1, {}}}, weight.scale(),
                                           weight.zero_point()));
    on_each_backend([&](const Context& context) {
      for (const Tiling& input : {Tiling(InputTiles{}), Tiling(InputTiles{32}), Tiling()}) {
        EXPECT_TRUE(layer_of(context, transposed, input, 1)(context.pool, x)
                        .same_bytes(layer_of(context, weight, input)(context.pool, x)));
      }
    });
  }
}

TEST(PackedWeight, TakesAnInputThatIsQuantizedAlreadyAndAddsItsTilesToPlusZero) {
  uint64_t seed = 0;
  for (const char* name : {"int4", "uint6", "int8"}) {
    for (const int64_t tile_size : {32, 48, 100}) {
      for (const uint64_t x_seed : {3, 6}) {
        const QTensor weight =
            random_qtensor(format_named(name), {{21, 100}, {0, tile_size}}, ++seed);
        const QTensor x = random_qtensor(format_named("int8"), {{5, 100}, {0, tile_size}}, x_seed);
        // The first row's scales are 0, so that only the starting zero decides its signs.
        Tensor scales = x.scale();
        std::fill_n(scales.data<float>(), scales.shape()[1], 0.0F);
        const Tensor expected = product_by_definition(x, weight, tile_size < 100 ? 0.0F : -0.0F);
        on_each_backend([&](const Context& context) {
          const Linear layer = layer_of(context, weight, InputTiles{tile_size});
          EXPECT_TRUE(run_on_codes(context, layer, x).same_bytes(expected)) << name << tile_size;
        });
      }
    }
  }
}

TEST(PackedWeight, LayersThatCannotShareAnInputStillRunTogether) {
  const Context context = any_context();
  const Tensor x = seeded_uniform({5, 64}, 1, 3);
  std::vector<Linear> layers;
  for (const auto& [name, tile] : {std::pair("int4", 32), {"int3", 32}, {"int8", 64}}) {
    const QTensor weight = random_qtensor(format_named(name), {{20, 64}, {0, tile}}, 1);
    layers.push_back(layer_of(context, weight, InputTiles{tile}));
  }
  EXPECT_TRUE(layers[0].weight().shares_input_with(layers[1].weight()));
  EXPECT_FALSE(layers[1].weight().shares_input_with(layers[2].weight()));
  std::vector<Tensor> outputs;
  std::vector<LinearTarget> targets;
  for (const Linear& layer : layers) {
    outputs.emplace_back(DType::kFloat32, Shape{5, 20});
    targets.push_back({&layer, Unary::kIdentity, nullptr, outputs.back().data<float>()});
  }
  Linear::run(context.pool, LinearRows{x.data<float>(), 5}, targets);
  for (size_t i = 0; i < layers.size(); ++i) {
    EXPECT_TRUE(outputs[i].same_bytes(layers[i](context.pool, x)));
  }
}

TEST(PackedWeight, StaysAsSmallAsItIsStored) {
  const auto expect_small = [](const QTensor& weight, Tiling input) {
    const int64_t stored = weight.storage().bytes() + std::max<int64_t>(weight.scale().bytes(), 0) +
                           std::max<int64_t>(weight.zero_point().bytes(), 0);
    on_each_backend([&](const Context& context) {
      EXPECT_LE(PackedWeight(context, weight, 0, input).bytes(), stored + stored / 25)
          << weight.format().name;
    });
  };
  const Shape shape{64, 1024};
  for (const Format* format : integer_weight_formats()) {
    const QTensor in_groups = random_qtensor(*format, {shape, {0, 128}}, 4);
    expect_small(random_qtensor(*format, {shape, {0, {}}}, 6), InputTiles{});
    expect_small(in_groups, std::nullopt);
    if (format->is_packed()) {
      expect_small(in_groups, InputTiles{32});
      expect_small(in_groups, InputTiles{128, RowScaling::kAffine});
    }
  }
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    expect_small(QTensor::of_floats(Tensor::zeros(dtype, shape)), std::nullopt);
  }
}

TEST(PackedWeight, RefusesWhatNoKernelCanRun) {
  const Context context = any_context();
  const Format& int4 = format_named("int4");
  const QTensor grouped = random_qtensor(int4, {{4, 64}, {0, 32}}, 1);
  EXPECT_THROW(layer_of(context, grouped, InputTiles{}), ValueError);
  EXPECT_THROW(layer_of(context, grouped, InputTiles{24}), ValueError);
  EXPECT_THROW(layer_of(context, grouped, std::nullopt, 1), ValueError);
  EXPECT_THROW(layer_of(context, QTensor::of_floats(seeded_uniform({4, 64}, 1, 1)), InputTiles{}),
               TypeError);
  const Quantization outside = Quantization::as_stored(int4, {{4, 64}, {}}, Tensor::of(1.0F),
                                                       Tensor::filled(DType::kInt32, {}, 8));
  EXPECT_THROW(layer_of(context, {outside, grouped.storage()}, std::nullopt), ValueError);
  const QTensor x = random_qtensor(format_named("int8"), {{2, 64}, {0, 16}}, 3);
  EXPECT_THROW(run_on_codes(context, layer_of(context, grouped, InputTiles{32}), x), ValueError);
}

TEST(PackedWeight, AConvolutionOnFloatsGivesTheBytesOfDequantizingFirst) {
  constexpr int64_t kPixels = 9;
  constexpr int64_t kChannels = 18;
  Window window;
  window.axes.back() = {
      .input = kPixels, .output = kPixels, .kernel = 3, .pad_before = 1, .pad_after = 1};
  const Tensor x = seeded_uniform({kPixels, kChannels}, 1, 3);
  for (const int64_t groups : {int64_t{1}, int64_t{3}, kChannels}) {
    const Shape shape{kChannels, 3, kChannels / groups};
    const Tensor halves = cast(any_context().pool, seeded_uniform(shape, 2, 1), DType::kBFloat16);
    for (const QTensor& filters :
         {random_qtensor(format_named("uint3"), {shape, {0, {}}}, 2),
          random_qtensor(format_named("int8"), {shape, {}}, 3), QTensor::of_floats(halves)}) {
      on_each_backend([&](const Context& context) {
        const auto run = [&](const Convolution& convolution) {
          Tensor y(DType::kFloat32, x.shape());
          convolution.run(context.pool, window, x.data<float>(),
                          {.output = y.data<float>(), .output_stride = kChannels});
          return y;
        };
        EXPECT_TRUE(run({context, filters.codes(), filters, groups, Images::kFloats})
                        .same_bytes(run({context, dequantize(context, filters), groups})));
      });
    }
  }
}

// The fingerprint must stay comparable with earlier releases', so the products with formats that it
// lacks are pinned here. If this digest must change, so must kArithmeticVersion.
TEST(PackedWeight, GivesTheCommittedDigest) {
  on_every_backend([](const Context& context) {
    Digest digest;
    const auto add = [&](const QTensor& weight, Tiling input) {
      for (const int64_t rows : {1, 9}) {
        digest.add(
            layer_of(context, weight, input)(context.pool, seeded_uniform({rows, 133}, 1, 8)));
      }
    };
    for (const char* name : {"uint2", "int3", "int4", "int5", "uint6", "int7", "uint8"}) {
      const Format& format = format_named(name);
      const QTensor weight = random_qtensor(format, {{83, 133}, {0, 64}}, format.bits);
      add(weight, InputTiles{32});
      add(weight, InputTiles{64, RowScaling::kAffine});
      add(weight, std::nullopt);
    }
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      add(QTensor::of_floats(cast(context.pool, seeded_uniform({83, 133}, 2, 1), dtype)), {});
    }
    EXPECT_EQ(digest.hex(), "299d013bd4827889");
  });
}

}  // namespace

}  // namespace samebits
