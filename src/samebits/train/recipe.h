// How one operand of a training product is quantized, and the ranges that follow from that.
#pragma once
#include <optional>

#include "samebits/train/code_format.h"

namespace samebits {

struct Recipe {
  // Whether its ranges are centred on 0, whatever the data.
  bool is_symmetric() const;
  // Whether one range serves every element, whatever the data.
  bool is_constant() const { return static_range || !method.reads_data(); }
  // Sets static_range. A symmetric recipe takes the larger end. Throws if it leaves out 0.
  void fix_range(float low, float high);

  // Null leaves the operand in float.
  const CodeFormat* format = nullptr;
  CalibrationMethod method{"absmax"};
  // Along the contracted axis; 0 means no tiles.
  int64_t tile_size = 0;
  // Whether each row has ranges of its own.
  bool channelwise = true;
  // Whether the elements outside their range are recorded, to be given no gradient.
  bool keeps_mask = false;
  std::optional<ClipRange> static_range = {};
};

// What the recipe's method makes of all of x, as [low, high]. That is [-inf, inf] if x is not
// finite and [inf, -inf] if it is empty, so the widest of several machines' ranges means the same.
Tensor batch_range(const Context& context, const Tensor& x, const Recipe& recipe);

// A static range that has taken in `batches` batches, after one more. It is their mean at first,
// and later a moving average. A batch's range that is not finite changes nothing.
Tensor moved_range(const Tensor& range, int64_t batches, const Tensor& seen);

}  // namespace samebits
