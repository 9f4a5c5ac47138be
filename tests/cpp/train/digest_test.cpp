// Outputs and gradients against committed digests, which every build must match. If one must
// change, so must kArithmeticVersion.
#include "samebits/runtime/session.h"
#include "samebits/train/convolution.h"
#include "samebits/train/dot.h"
#include "samebits/train/noise.h"
#include "support.h"

namespace samebits {

namespace {

Rule rule_of(const char* act, const char* act_method, const char* weight, const char* weight_method,
             const char* bwd, const char* bwd_method, bool is_stochastic = false,
             int64_t tile_size = 0) {
  return {.weight_format = &format_named(weight),
          .act_format = &format_named(act),
          .tile_size = tile_size,
          .weight_method = CalibrationMethod(weight_method),
          .act_method = CalibrationMethod(act_method),
          .bwd_format = bwd != nullptr ? &format_named(bwd) : nullptr,
          .bwd_method = CalibrationMethod(bwd_method),
          .bwd_weight_grad_tile_size = tile_size,
          .bwd_stochastic_rounding = is_stochastic};
}

std::vector<Rule> all_rules(int64_t tile_size) {
  return {
      rule_of("int8", "absmax", "int8", "absmax", "int8", "absmax"),
      rule_of("uint5", "minmax,0.8", "int3", "minmax", "int8", "rms,2", true),
      rule_of("int8", "percentile,90", "int4", "mse", "uint6", "absmax", true, tile_size),
      rule_of("int4", "fixed,-0.5,0.75", "int2", "rms,1.5", nullptr, "absmax"),
      rule_of("float8_e4m3fn", "absmax,0.9", "float8_e4m3fn", "absmax", "float8_e5m2", "absmax"),
  };
}

void add_passes(const std::array<Tensor, 2>& inputs, const Rule& rule, const ForwardPass& forward,
                FunctionRef<Tensor(const BackwardPass&)> backward, Digest& digest) {
  constexpr std::array<int32_t, 2> kKey{7, -3};
  const std::array<Operand, 2> saved{forward.lhs, forward.rhs};
  digest.add(forward.output);
  for (const int side : {0, 1}) {
    const QTensor& other = saved[1 - side].values;
    digest.add(backward(
        {rule, static_cast<Side>(side), inputs[side].shape(), saved[side].mask,
         seeded_uniform(forward.output.shape(), 3, 1),
         other.granularity().tile_size ? QTensor::of_floats(inputs[1 - side]) : other,
         rule.bwd_stochastic_rounding ? std::optional(noise_key(kKey, side)) : std::nullopt}));
  }
}

TEST(TrainingDigest, OfARaggedDotIsTheCommittedOne) {
  const std::array inputs{seeded_uniform({91, 75}, 1, 1), seeded_uniform({3, 37, 75}, 2, 1)};
  const std::array<int64_t, 3> sizes{70, 0, 19};
  on_every_backend([&](const Context& context) {
    Digest digest;
    for (const Rule& rule : all_rules(32)) {
      add_passes(
          inputs, rule, dot_forward(context, inputs[0], inputs[1], sizes, rule),
          [&](const BackwardPass& pass) { return dot_backward(context, pass, sizes); }, digest);
    }
    EXPECT_EQ(digest.hex(), "a404c56ef23ffd3f");
  });
}

TEST(TrainingDigest, OfAConvolutionIsTheCommittedOne) {
  Window window{.samples = 2};
  window.axes[1] = {
      .input = 9, .output = 5, .kernel = 3, .stride = 2, .pad_before = 1, .pad_after = 1};
  window.axes[2] = {.input = 5, .output = 6, .kernel = 2, .dilation = 3, .input_dilation = 2};
  const ConvGeometry geometry{window, 2, 10, 38, 2};
  const std::array inputs{seeded_uniform(geometry.image_shape(), 1, 1),
                          seeded_uniform(geometry.filter_shape(), 2, 1)};
  on_every_backend([&](const Context& context) {
    Digest digest;
    for (const Rule& rule : all_rules(0)) {
      add_passes(
          inputs, rule, conv_forward(context, inputs[0], inputs[1], geometry, rule),
          [&](const BackwardPass& pass) { return conv_backward(context, pass, geometry); }, digest);
    }
    EXPECT_EQ(digest.hex(), "ba0b2e5ca9853d91");
  });
}

// The file has a layer for each body of RoundCalibratedTiles, and one with compact scales.
TEST(TrainingDigest, OfAnExportedFileIsTheCommittedOne) {
  const Feeds feeds{{"x", seeded_uniform({5, 640}, 1, 2)}};
  on_every_backend([&](const Context& context) {
    Session session(SAMEBITS_TEST_DATA "/trained-v1.onnx", context.pool.threads(), context.kernels);
    Digest digest;
    for (const Tensor& output : session.run({}, feeds)) {
      digest.add(output);
    }
    EXPECT_EQ(digest.hex(), "4d194499e06b3790");
  });
}

}  // namespace

}  // namespace samebits
