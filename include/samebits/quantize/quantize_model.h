// Release 0.1's way to the quantizer. New programs include api/quantize_model.h, and use Rule.
#pragma once
#include "samebits/api/quantize_model.h"

namespace samebits {

enum class Activations : uint8_t { kFloat, kDynamic, kStatic };

struct LayerChoice {
  operator Rule() const {
    const bool is_static = activations == Activations::kStatic;
    return {
        weight_bits == 0 ? nullptr : &integer_format(weight_bits, true),
        activations == Activations::kFloat ? nullptr : &integer_format(8, is_signed || !is_static),
        tile_size,
        is_static,
        weight_method,
        activation_method};
  }

  int weight_bits = 0;
  Activations activations = Activations::kFloat;
  int64_t tile_size = 0;
  CalibrationMethod weight_method{"absmax"};
  CalibrationMethod activation_method{"absmax"};
  bool is_signed = false;
};

inline LayerChoice default_choice(const Layer& layer, int weight_bits, Activations activations) {
  const Rule rule = default_rule(layer, LayerChoice{weight_bits, activations});
  const Activations kind = rule.act_static_scale ? Activations::kStatic : Activations::kDynamic;
  return {rule.weight_format == nullptr ? 0 : rule.weight_format->bits,
          rule.act_format == nullptr ? Activations::kFloat : kind, rule.tile_size,
          rule.weight_method, rule.act_method};
}

}  // namespace samebits
