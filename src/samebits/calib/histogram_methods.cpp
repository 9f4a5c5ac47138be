// The calibration methods that choose a range from a histogram.
#include <cmath>

#include "samebits/calib/method.h"

namespace samebits {

namespace {

// The search shrinks a bound by quarter octaves, then tries the eighths of that around the best.
constexpr float kCoarseRatio = 0.840896428F;  // 2^(-1/4)
constexpr float kFineRatio = 0.978572071F;    // 2^(-1/32)
constexpr int kCoarseSteps = 160;
constexpr int kFineSteps = 15;
constexpr int kAffineRounds = 2;

struct Point {
  float value;
  double count;
};

std::vector<Point> points_of(const Histogram& histogram) {
  std::vector<Point> points;
  points.reserve(histogram.bins.size());
  for (const Histogram::Bin& bin : histogram.bins) {
    points.push_back({bin.value(), static_cast<double>(bin.count)});
  }
  return points;
}

ClipRange clipped_at(const Observed& seen, float bound) {
  if (seen.type.is_signed()) {
    return {0 - bound, bound, true};
  }
  return {std::max(seen.low, -bound), std::min(seen.high, bound), false};
}

class ErrorSearch {
 public:
  explicit ErrorSearch(const Observed& seen)
      : type_(seen.type),
        points_(points_of(seen.summary.histogram)),
        best_(clipped_at(seen, std::max(seen.high, -seen.low))),
        least_(error_of(best_).total) {}

  // Searches over candidate(bound), for bounds from `largest` down.
  template <typename Candidate>
  void shrink(float largest, Candidate candidate) {
    float centre = largest;
    double centre_error = INFINITY;
    float bound = largest;
    for (int step = 0; step < kCoarseSteps && bound != 0; ++step, bound *= kCoarseRatio) {
      const Errors errors = consider(candidate(bound));
      if (errors.total < centre_error) {
        centre = bound;
        centre_error = errors.total;
      }
      if (errors.clipping > least_) {
        break;  // a smaller bound only clips more
      }
    }
    bound = centre == largest ? largest : centre / kCoarseRatio;
    for (int step = 0; step < kFineSteps; ++step) {
      bound *= kFineRatio;
      consider(candidate(bound));
    }
  }

  const ClipRange& best() const { return best_; }

 private:
  struct Errors {
    double total = 0;
    double clipping = 0;
  };

  Errors error_of(const ClipRange& range) const {
    // Adding and subtracting this rounds to an integer, without a call into the platform's library.
    constexpr double kRounder = 0x1.8p52;
    const auto [scale, zero_point] = parameters_for(range, type_);
    const auto lowest = static_cast<double>(type_.lowest - zero_point);
    const auto highest = static_cast<double>(type_.highest - zero_point);
    const float inverse = 1 / scale;
    Errors errors;
    for (const Point& point : points_) {
      const double scaled = point.value * inverse;
      const double inside = std::clamp(scaled, lowest, highest);
      const double error = point.value - (inside + kRounder - kRounder) * scale;
      errors.total += point.count * error * error;
      errors.clipping += inside == scaled ? 0 : point.count * error * error;
    }
    return errors;
  }

  Errors consider(const ClipRange& range) {
    const Errors errors = error_of(range);
    if (errors.total < least_) {
      best_ = range;
      least_ = errors.total;
    }
    return errors;
  }

  const Format& type_;
  std::vector<Point> points_;
  ClipRange best_;
  double least_;
};

}  // namespace

ClipRange percentile_range(const Observed& observed, double percent) {
  std::vector<Point> points = points_of(observed.summary.histogram);
  double total = 0;
  for (Point& point : points) {
    point.value = std::abs(point.value);
    total += point.count;
  }
  std::sort(points.begin(), points.end(),
            [](const Point& a, const Point& b) { return a.value < b.value; });
  const double rank = std::ceil(total * percent / 100);
  double seen = 0;
  for (const Point& point : points) {
    seen += point.count;
    // A bound of 0 would lose every value that is not 0, so sparse data keeps its smallest.
    if (seen >= rank && rank < total && point.value > 0) {
      return clipped_at(observed, point.value);
    }
  }
  return clipped_at(observed, std::max(observed.high, -observed.low));
}

ClipRange least_error_range(const Observed& observed) {
  ErrorSearch search(observed);
  search.shrink(std::max(observed.high, -observed.low),
                [&](float bound) { return clipped_at(observed, bound); });
  for (int round = 0;
       !observed.type.is_signed() && observed.low < 0 && observed.high > 0 && round < kAffineRounds;
       ++round) {
    search.shrink(observed.high, [low = search.best().low](float high) {
      return ClipRange{low, high, false};
    });
    search.shrink(observed.low, [high = search.best().high](float low) {
      return ClipRange{low, high, false};
    });
  }
  return search.best();
}

}  // namespace samebits
