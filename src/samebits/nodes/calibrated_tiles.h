// The RoundCalibratedTiles node, which quantizes activations as any training rule does, tile by
// tile along the last axis, and dequantizes them again:
//
//   RoundCalibratedTiles(x, int64 tile size [1], float64 settings) -> x, rounded
//
// Its attribute "method" names a calibration method. The settings are the lowest code, the highest
// code, 1 if all rows share their ranges or else 0, and then the method's numbers. The numbers of
// "fixed" are the range's two ends, and 1 if the range is symmetric or else 0.
#pragma once
#include "samebits/nodes/builder.h"
#include "samebits/train/operand_rule.h"

namespace samebits {

// The rule has an integer format and a tile size, and its range too if it is static.
ValueId emit_round_calibrated_tiles(GraphBuilder& graph, ValueId x, const OperandRule& rule);

// The reverse. Throws ValueError if the settings make no sense.
OperandRule rounding_rule(std::string_view method, const Tensor& settings, int64_t tile_size);

}  // namespace samebits
