// What a Rule means for each operand of a training product, and the static ranges of activations.
#pragma once
#include <optional>

#include "samebits/calib/rule.h"
#include "samebits/ops/hadamard.h"

namespace samebits {

// lhs is the activation, and rhs the weight.
enum class Side : uint8_t { kLhs, kRhs };

// The part of a Rule that concerns one operand. Python reads these fields too, and derives none.
struct OperandRule {
  // `act_range` is float32 [low, high], for the lhs of a rule with act_static_scale. Throws
  // ValueError if the range leaves out 0.
  static OperandRule of_forward(const Rule& rule, Side side, const Tensor& act_range = {});
  // The two factors of the product that makes one side's gradient: the output's gradient, and the
  // other side's operand if that was saved in float and so has to be quantized again.
  static OperandRule of_gradient(const Rule& rule, Side side);
  static OperandRule of_requantized(const Rule& rule, Side side);

  // Whether the ranges are centred on 0, whatever the data.
  bool is_symmetric() const;
  // Whether one range serves every element, whatever the data.
  bool is_constant() const { return is_static || !method.reads_data(); }

  // Null leaves the operand in float.
  const Format* format = nullptr;
  CalibrationMethod method{"absmax"};
  // Along the contracted axis; 0 means no tiles.
  int64_t tile_size = 0;
  // Whether each row has ranges of its own.
  bool channelwise = true;
  bool is_static = false;
  // Whether the elements outside their range are recorded, to be given no gradient.
  bool keeps_mask = false;
  // If it is given, it takes the place of calibration.
  std::optional<ClipRange> static_range = {};
  // A format's tensor scale spans a whole weight, but only one row of any other operand.
  bool is_weight = false;
};

// None, unless the rule rotates. Training has no data to choose a rotation from.
Rotation rotation_for(const Rule& rule, int64_t depth);

// The range that the rule's method for activations finds in all of x, as [low, high]. That is
// [-inf, inf] if x is not finite and [inf, -inf] if x is empty, so that the widest of several
// machines' ranges keeps both meanings.
Tensor batch_range(const Context& context, const Tensor& x, const Rule& rule);

// Moves a static range, which has taken in `batches` batches, towards the next batch's range,
// `seen`. The result is the batches' mean at first, and later a moving average. If `seen` is not
// finite, the range stays as it is.
Tensor moved_range(const Tensor& range, int64_t batches, const Tensor& seen);

}  // namespace samebits
