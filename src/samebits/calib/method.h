// The calibration methods, and their one grammar: a name, then numbers, separated by commas.
#pragma once
#include <string>

#include "samebits/calib/summary.h"
#include "samebits/formats/format.h"

namespace samebits {

// The values that codes must cover. It holds 0.
struct ClipRange {
  float low;
  float high;
  bool symmetric;
};

struct ScaleAndZero {
  float scale;
  int64_t zero_point;
};

// A `min_scale` of 0 sets no floor. Throws ValueError if the range is not finite.
ScaleAndZero parameters_for(const ClipRange& range, const Format& type, float min_scale = 0);

// What is known of one group.
struct Observed {
  float low;   // at most 0
  float high;  // at least 0
  const Summary& summary;
  const Format& type;
};

class CalibrationMethod {
 public:
  struct Definition;

  // Throws ValueError if the text does not follow the grammar. The message calls it `argument`.
  explicit CalibrationMethod(std::string_view text, const std::string& argument = "calibration");

  const std::string& text() const { return text_; }
  std::string_view name() const;
  const std::vector<double>& numbers() const { return numbers_; }
  // The first number, or 1 if there is none.
  float factor() const;
  Needs needs() const;
  bool reads_data() const;
  ClipRange choose(const Observed& observed) const;

  bool operator==(const CalibrationMethod& other) const {
    return definition_ == other.definition_ && numbers_ == other.numbers_;
  }

 private:
  std::string text_;
  const Definition* definition_ = nullptr;
  std::vector<double> numbers_;
};

// The two methods that read a histogram. They give a symmetric range for a signed format, and an
// affine one for an unsigned format.
ClipRange percentile_range(const Observed& observed, double percent);
ClipRange least_error_range(const Observed& observed);

}  // namespace samebits
