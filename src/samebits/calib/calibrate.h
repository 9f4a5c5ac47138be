// Chooses scales and zero points from data.
#pragma once
#include "samebits/calib/method.h"
#include "samebits/calib/range.h"
#include "samebits/formats/qtensor.h"

namespace samebits {

// For each group: the range that its codes cover, and the parameters that follow from it.
struct Calibration {
  explicit Calibration(const Shape& parameter_shape);

  // Threads may fill different groups at once.
  void fill(int64_t group, const CalibrationMethod& method, const Format& type,
            const Ranges& ranges, const Summary& summary, float min_scale = 0);

  Tensor low;
  Tensor high;
  Tensor scale;
  Tensor zero_point;
};

// The parameters for a float32 tensor. If x is only a part of a tensor whose format has a tensor
// scale, `tensor_bound` is the largest magnitude in the whole.
Quantization calibrate(const Context& context, const Tensor& x, const Format& type,
                       const Granularity& granularity, const CalibrationMethod& method,
                       std::optional<float> tensor_bound = {});

// Calibrates on x itself, then quantizes it. docs/numerics.md defines the methods.
QTensor quantize(const Context& context, const Tensor& x, const Format& type,
                 const Granularity& granularity, std::string_view calibration);

}  // namespace samebits
