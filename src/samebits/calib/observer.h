// Calibrates on a stream of batches, in memory that does not grow with the stream.
//
// Unless it keeps a moving average, the result depends on the set of values alone: it is what
// quantize() gives for all the batches at once, however they were ordered, split or merged.
#pragma once
#include "samebits/calib/calibrate.h"

namespace samebits {

struct ObserverSettings {
  const Format* type;
  Granularity granularity;
  CalibrationMethod method;
  // If set, each batch moves the range this fraction of the way to its own, as in PyTorch.
  std::optional<float> averaging_constant = {};
  float min_scale = 0;

  bool operator==(const ObserverSettings&) const = default;
};

struct ObserverState {
  // How many batches it has seen, not counting empty ones.
  int64_t batches = 0;
  Shape parameter_shape = {};
  Ranges ranges{0};
  // One for each group, if the method needs more than the range.
  std::vector<Summary> summaries = {};
};

class Observer {
 public:
  // Throws ValueError for a bad setting, or a state that no stream could have led to.
  explicit Observer(ObserverSettings settings, ObserverState state = {});

  const ObserverSettings& settings() const { return settings_; }
  const ObserverState& state() const { return state_; }

  // If either throws ValueError, nothing has changed. An empty batch is ignored.
  void update(const Context& context, const Tensor& batch);
  // Moving averages meet in their mean, weighted by their numbers of batches.
  void merge(const Observer& other);

  Calibration calibrate(const Context& context) const;
  QTensor quantize(const Context& context, const Tensor& x) const;

 private:
  void check_same_groups(const Shape& parameter_shape, const std::string& source) const;
  void absorb(const Shape& parameter_shape, const Ranges& ranges, float weight);

  ObserverSettings settings_;
  ObserverState state_;
};

}  // namespace samebits
