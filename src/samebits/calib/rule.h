// How a layer is quantized. It has the fields of Python's Rule and QtRule, less those that say
// which layers a rule is for. The quantizer, training and export all read this one record.
#pragma once
#include <optional>

#include "samebits/calib/method.h"

namespace samebits {

struct Rule {
  bool operator==(const Rule&) const = default;

  // Null leaves the operand in float.
  const Format* weight_format = nullptr;
  const Format* act_format = nullptr;
  // How many neighbours along the contracted axis share a scale; 0 for all of them.
  int64_t tile_size = 0;
  // Whether the activations' range is fixed beforehand, instead of found for each token.
  bool act_static_scale = false;
  CalibrationMethod weight_method{"absmax"};
  CalibrationMethod act_method{"absmax"};

  // The rest is for training alone.
  const Format* bwd_format = nullptr;
  CalibrationMethod bwd_method{"absmax"};
  int64_t bwd_weight_grad_tile_size = 0;
  bool bwd_stochastic_rounding = false;
  bool disable_channelwise_axes = false;
  bool clip_gradients = true;

  // Whether the layer's input and weight are rotated first. If it is not set, those of a trellis
  // are.
  std::optional<bool> rotate = {};
  // For training: whether an operand that backward gets in float stays in float.
  bool use_original_residuals = false;
};

bool is_rotated(const Rule& rule);

// A rule as lines of "name=value", for converted layers and for compiled JAX programs. People store
// both, so a name never changes. A missing one has its default.
std::string rule_to_text(const Rule& rule);
// Throws ValueError for a name or a value that it does not know.
Rule rule_from_text(std::string_view text);

}  // namespace samebits
