// The scales of the formats whose codes are not evenly spaced. `bounds` has each group's largest
// magnitude, as a calibration method found it.
#pragma once
#include "samebits/calib/method.h"
#include "samebits/formats/qtensor.h"
#include "samebits/ops/context.h"

namespace samebits {

// Throws ValueError, which calls the method `argument`, if the format cannot use it.
void check_method_suits(const CalibrationMethod& method, const Format& format,
                        std::string_view argument);

// By the rule of the format's owner. The first two are for a format with a scale_table.
float tensor_scale_for(const Format& format, float bound);
uint8_t block_scale_code(const Format& format, float bound, float tensor_scale);
Quantization table_scales(const Format& format, const Grouping& grouping, const Tensor& bounds,
                          std::optional<float> tensor_bound);
Quantization trellis_scales(const Context& context, const Tensor& matrix, const Format& format,
                            const Grouping& grouping, const Tensor& bounds);

}  // namespace samebits
