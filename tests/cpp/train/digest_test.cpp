// Outputs and gradients against committed digests, which every build must match. If one must
// change, so must kArithmeticVersion.
#include "samebits/train/convolution.h"
#include "samebits/train/dot.h"
#include "samebits/train/noise.h"
#include "support.h"

namespace samebits {

namespace {

struct Recipes {
  Recipe lhs;
  Recipe rhs;
  Recipe gradient;
  bool is_stochastic = false;
};

Recipe recipe(const char* type, const char* method, int64_t tile_size = 0) {
  return {&CodeFormat::named(type), CalibrationMethod(method), tile_size, true, true};
}

std::vector<Recipes> all_recipes(int64_t tile_size) {
  return {
      {recipe("int8", "absmax"), recipe("int8", "absmax"), recipe("int8", "absmax")},
      {recipe("uint5", "minmax,0.8"), recipe("int3", "minmax"), recipe("int8", "rms,2"), true},
      {recipe("int8", "percentile,90", tile_size), recipe("int4", "mse", tile_size),
       recipe("int6", "absmax", tile_size), true},
      {recipe("int4", "fixed,-0.5,0.75"), recipe("int2", "rms,1.5"), {}},
      {recipe("float8_e4m3fn", "absmax,0.9"), recipe("float8_e4m3fn", "absmax"),
       recipe("float8_e5m2", "absmax")},
  };
}

void add_passes(const std::array<Tensor, 2>& inputs, const Recipes& recipes,
                const ForwardPass& forward, FunctionRef<Tensor(const BackwardPass&)> backward,
                Digest& digest) {
  constexpr std::array<int32_t, 2> kKey{7, -3};
  const std::array<Operand, 2> saved{forward.lhs, forward.rhs};
  digest.add(forward.output);
  for (const int side : {0, 1}) {
    const Operand& other = saved[1 - side];
    const bool is_tiled = other.scale.shape()[1] > 1;
    digest.add(
        backward({static_cast<Side>(side), inputs[side].shape(), saved[side].mask,
                  seeded_uniform(forward.output.shape(), 3, 1),
                  is_tiled ? Operand{inputs[1 - side], other.format} : other, recipes.gradient,
                  recipes.is_stochastic ? std::optional(noise_key(kKey, side)) : std::nullopt}));
  }
}

TEST(TrainingDigest, OfARaggedDotIsTheCommittedOne) {
  const std::array inputs{seeded_uniform({91, 75}, 1, 1), seeded_uniform({3, 37, 75}, 2, 1)};
  const std::array<int64_t, 3> sizes{70, 0, 19};
  on_every_backend([&](const Context& context) {
    Digest digest;
    for (const Recipes& recipes : all_recipes(32)) {
      add_passes(
          inputs, recipes,
          dot_forward(context, inputs[0], inputs[1], sizes, recipes.lhs, recipes.rhs),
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
    for (const Recipes& recipes : all_recipes(0)) {
      add_passes(
          inputs, recipes,
          conv_forward(context, inputs[0], inputs[1], geometry, recipes.lhs, recipes.rhs),
          [&](const BackwardPass& pass) { return conv_backward(context, pass, geometry); }, digest);
    }
    EXPECT_EQ(digest.hex(), "ba0b2e5ca9853d91");
  });
}

}  // namespace

}  // namespace samebits
