// Release 0.1's way to the quantizer. New programs include api/quantize_model.h, and use Rule.
#pragma once
#include "samebits/api/quantize_model.h"
#include "samebits/runtime/session.h"

namespace samebits {

using LayerChoice = Rule;
enum class Activations : uint8_t { kFloat, kDynamic, kStatic };

inline Rule default_choice(const Layer& layer, int weight_bits, Activations activations) {
  const Format* act_format =
      activations == Activations::kFloat ? nullptr : &integer_format(8, true);
  return default_rule(layer, {.weight_format = &integer_format(weight_bits, true),
                              .act_format = act_format,
                              .act_static_scale = activations == Activations::kStatic});
}

}  // namespace samebits
