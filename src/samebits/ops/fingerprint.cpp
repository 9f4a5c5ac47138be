#include "samebits/ops/fingerprint.h"

#include <iomanip>

#include "samebits/base/float_mode.h"
#include "samebits/base/mix.h"
#include "samebits/ops/attention/attention.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/conv/convolution.h"
#include "samebits/ops/conv/window_pools.h"
#include "samebits/ops/hadamard.h"
#include "samebits/ops/matmul/linear.h"
#include "samebits/ops/pooling.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/table.h"

namespace samebits {

namespace {

// Odd sizes, so that every kernel meets its full tiles and its tails.
constexpr int64_t kRows = 71;
constexpr int64_t kDepth = 133;
constexpr int64_t kColumns = 83;

void add_products(const Context& context, const Tensor& x, Digest& digest) {
  const Tensor weight = seeded_uniform({kColumns, kDepth}, 2, 1);
  const Tensor bias = seeded_uniform({kColumns}, 3, 1);
  const Quantization int8(format_named("int8"), {weight.shape(), {}}, Tensor::of(0.0077F),
                          Tensor::zeros(DType::kInt32, {}));
  const QTensor codes = quantize(context, weight, int8);
  digest.add(dequantize(context, codes));
  for (const RowScaling scaling : {RowScaling::kSymmetric, RowScaling::kAffine}) {
    digest.add(Linear::from_quantized(context, codes, bias, scaling)(context.pool, x));
  }
  digest.add(Linear::from_float(context, weight, bias)(context.pool, x));
}

void add_int4_products(const Context& context, const Tensor& x, Digest& digest) {
  constexpr int64_t kGroups = 3;
  const Tensor nibbles(DType::kInt8, {kColumns * kGroups * kGroupDepth / 2}, x.data());
  const Tensor scales = seeded_uniform({kColumns, kGroups}, 8, 1);
  for (const Tensor& scale :
       {scales, as_float32(context, cast(context.pool, scales, DType::kFloat16), "scale")}) {
    const Grouping groups({kColumns, kGroups * kGroupDepth}, {0, kGroupDepth});
    const QTensor weight(Quantization::as_stored(format_named("int4"), groups, scale), nibbles);
    const Linear layer(std::make_shared<PackedWeight>(context, weight, 0, InputTiles{kGroupDepth}),
                       nullptr);
    for (const int64_t rows : {int64_t{1}, kRows}) {
      digest.add(layer(context.pool, Tensor(DType::kFloat32, {rows, layer.depth()}, x.data())));
    }
  }
}

// A depthwise filter and the pools, on floats and on codes, over one axis of kRows pixels.
void add_windows(const Context& context, const Tensor& x, Digest& digest) {
  Window window;
  window.axes.back() = {
      .input = kRows, .output = kRows, .kernel = 3, .pad_before = 1, .pad_after = 1};
  const Tensor filters(DType::kFloat32, {kDepth, 3, 1}, x.data());
  const Pooling pooling{window, kDepth, false};
  Tensor floats(DType::kFloat32, x.shape());
  Convolution(context, filters, kDepth)
      .run(context.pool, window, x.data<float>(),
           {.output = floats.data<float>(), .output_stride = kDepth});
  digest.add(floats);
  max_pool(context, pooling, x, floats);
  digest.add(floats);
  average_pool(context, pooling, x.data<float>(), floats.data<float>());
  digest.add(floats);

  const Tensor given(DType::kUInt8, x.shape(), x.data());
  const CodeGrid grid{0.03F, 101};
  const RowQuantization parameters{grid.scale, grid.zero_point};
  const Tensor int8(DType::kInt8, filters.shape(), x.data());
  const Convolution depthwise(context, int8, filter_quantization(int8, Tensor::of(0.004F), {}),
                              kDepth, Images::kCodes);
  const Requantizer requantizer(grid.scale, depthwise.scales(), {}, grid, depthwise.largest_sum());
  Tensor codes(DType::kUInt8, x.shape());
  depthwise.run(context.pool, window, {given.data<uint8_t>(), {&parameters, 1}},
                {codes.data<uint8_t>(), kDepth, requantizer});
  for (const bool is_product : {false, true}) {
    digest.add(codes);
    context.kernels.combine_codes({is_product,
                                   {given.data<uint8_t>(), 1, 7, 0.007F},
                                   {codes.data<uint8_t>(), 1, 99, 0.9F},
                                   codes.count(),
                                   grid.range(),
                                   codes.data<uint8_t>()});
  }
  digest.add(codes);
  max_pool(context, pooling, given, codes);
  digest.add(codes);
  average_pool(context, pooling, given.data<uint8_t>(), grid, codes.data<uint8_t>(), {0.02F, 90});
  digest.add(codes);
}

void add_winograd(const Context& context, const Tensor& x, Digest& digest) {
  constexpr int64_t kChannels = 32;
  constexpr int64_t kSide = 9;
  Window window;
  window.axes[1] = window.axes[2] = {
      .input = kSide, .output = kSide, .kernel = 3, .pad_before = 1, .pad_after = 1};
  const Tensor filters(DType::kInt8, {kChannels, 9, kChannels}, x.data());
  Tensor sums(DType::kInt32, {kSide, kSide, kChannels});
  Winograd(context, filters, filter_quantization(filters, {}, {}))
      .run(context.pool, window, x.data<uint8_t>(), {1, 101}, x.data<float>(),
           {sums.data<int32_t>(), kChannels});
  digest.add(sums);
}

void add_functions(const Context& context, const Tensor& x, Digest& digest) {
  Tensor y(DType::kFloat32, x.shape());
  for (const Unary function :
       {Unary::kRelu, Unary::kGelu, Unary::kGeluTanh, Unary::kTanh, Unary::kSigmoid, Unary::kExp,
        Unary::kErf, Unary::kHardSwish, Unary::kSilu}) {
    context.kernels.unary(function, x.data<float>(), x.count(), y.data<float>());
    digest.add(y);
  }
  context.kernels.softmax(x.data<float>(), x.count(), y.data<float>());
  digest.add(y);
  context.kernels.layer_norm(x.data<float>(), 1, x.count(), x.data<float>(), x.data<float>(), 1e-5F,
                             y.data<float>());
  digest.add(y);
  context.kernels.rms_norm(x.data<float>(), x.count(), x.data<float>(), 1e-5F, y.data<float>());
  context.kernels.rotate(x.data<float>(), x.data<float>() + 1, x.data<float>() + 2, kColumns,
                         y.data<float>());
  digest.add(y);
  digest.add(normalize_rows(context, x));
}

void add_attention(const Context& context, int code_bits, Digest& digest) {
  const Shape shape{2, kRows, 3, 21};
  Tensor mask = Tensor::zeros(DType::kFloat32, {2, 1, 1, kRows});
  std::fill_n(mask.data<float>() + kRows - 9, 27, -10000.0F);
  Tensor output(DType::kFloat32, shape);
  attention(context,
            {seeded_uniform(shape, 4, 2), seeded_uniform(shape, 5, 2), seeded_uniform(shape, 6, 2),
             mask, 0.3F, false, 1, 0, code_bits},
            output);
  digest.add(output);
}

void add_training(const Context& context, const Tensor& x, Digest& digest) {
  Tensor y(DType::kFloat32, x.shape());
  context.kernels.dither(x.data<float>(), x.count(), 0.3F, {1, 2}, y.data<float>());
  digest.add(y);
  // Any bytes will do as sums.
  const Tensor sums = Tensor::copy_of(DType::kInt32, x.shape(), x.data());
  context.kernels.add_scaled_sums(sums.data<int32_t>(), x.count(), 1e-9F, x.data<float>(),
                                  y.data<float>());
  digest.add(y);
  context.kernels.transpose_floats({x.data<float>(), kDepth}, kRows, kDepth, y.data<float>(),
                                   kRows);
  digest.add(y);
}

void add_tables(const Context& context, const Tensor& x, Digest& digest) {
  const Tensor lows = seeded_uniform({kRangeCandidates}, 7, 4);
  Tensor costs(DType::kFloat32, {kRangeCandidates});
  context.kernels.range_costs(x.data<float>(), x.count(), false, lows.data<float>(),
                              x.data<float>(), 15, costs.data<float>());
  digest.add(costs);
  const GridFit fit = context.kernels.fit_grid(x.data<float>(), x.count(), {0.5F, -4, 2, 15});
  digest.add(Tensor::copy_of(DType::kUInt8, {sizeof(fit)}, &fit));
  // With one bit clear in every byte, any bytes are a table whose scales and biases are finite.
  Tensor table = Tensor::copy_of(DType::kUInt8, {kRows, kDepth}, x.data());
  std::for_each_n(table.data<uint8_t>(), table.count(), [](uint8_t& byte) { byte &= 0xBF; });
  for (const int64_t bits : {8, 4, 2}) {
    digest.add(embedding_bag(context, table, bits,
                             Tensor::of(std::vector<int64_t>{3, kRows - 1, 9}),
                             Tensor::of(std::vector<int64_t>{0})));
  }
}

}  // namespace

void Digest::add(const Tensor& tensor) {
  constexpr uint64_t kPrime = 0x100000001B3;
  for (const uint8_t byte : std::span(tensor.data<uint8_t>(), tensor.bytes())) {
    state_ = (state_ ^ byte) * kPrime;
  }
}

std::string Digest::hex() const {
  return concat(std::hex, std::setfill('0'), std::setw(16), state_);
}

Tensor seeded_uniform(const Shape& shape, uint64_t seed, float bound) {
  const StandardFloatMode mode;
  Tensor tensor(DType::kFloat32, shape);
  for (int64_t i = 0; i < tensor.count(); ++i) {
    const auto top_24_bits = static_cast<float>(mix(mix(seed) + i) >> 40);
    tensor.data<float>()[i] = (top_24_bits * 0x1p-23F - 1) * bound;
  }
  return tensor;
}

std::string arithmetic_fingerprint(const Context& context) {
  const StandardFloatMode mode;
  const Tensor x = seeded_uniform({kRows, kDepth}, 1, 8);
  Digest digest;
  add_products(context, x, digest);
  add_int4_products(context, x, digest);
  add_windows(context, x, digest);
  add_functions(context, x, digest);
  add_attention(context, 0, digest);
  add_tables(context, x, digest);
  add_training(context, x, digest);
  return digest.hex();
}

std::string later_fingerprint(const Context& context) {
  const StandardFloatMode mode;
  const Tensor x = seeded_uniform({kRows, kDepth}, 1, 8);
  Tensor y(DType::kFloat32, x.shape());
  Digest digest;
  context.kernels.unary(Unary::kCoarseGelu, x.data<float>(), x.count(), y.data<float>());
  digest.add(y);
  add_attention(context, 16, digest);
  add_attention(context, 8, digest);
  digest.add(rotated_inputs(context, Rotation::plain(3 * kHadamardOrder),
                            seeded_uniform({kRows, 3 * kHadamardOrder}, 9, 8)));
  add_winograd(context, x, digest);
  return digest.hex();
}

}  // namespace samebits
