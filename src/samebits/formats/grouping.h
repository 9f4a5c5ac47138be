// Which elements of a tensor share a scale and a zero point.
//
// `axis` gives each of its indices, a channel, parameters of its own. `tile_size` also splits the
// last axis into tiles, of which the last may be short. The parameters' shape is then (),
// [channels] or [channels, tiles].
#pragma once
#include <optional>

#include "samebits/base/function_ref.h"
#include "samebits/tensor/shape.h"

namespace samebits {

struct Granularity {
  std::optional<int64_t> axis;
  std::optional<int64_t> tile_size;

  bool operator==(const Granularity&) const = default;
};

// Consecutive elements that all use group `group`, or that use it and the following ones in turn.
struct GroupRun {
  int64_t first;
  int64_t count;
  int64_t group;
  bool per_element;
};

// Where one group's elements are: `runs` runs of equal length.
struct GroupElements {
  int64_t start_of(int64_t run) const {
    return first + run / inner_runs * outer_stride + run % inner_runs * inner_stride;
  }

  int64_t first;
  int64_t run_length;
  int64_t runs;
  int64_t inner_runs;
  int64_t inner_stride;
  int64_t outer_stride;
};

class Grouping {
 public:
  // Throws ValueError if the granularity does not suit the shape.
  Grouping(const Shape& shape, const Granularity& granularity);

  const Shape& shape() const { return shape_; }
  // Its axis is not negative.
  const Granularity& granularity() const { return granularity_; }
  int64_t channels() const { return channels_; }
  int64_t groups() const { return channels_ * tiles_; }
  Shape parameter_shape() const;

  GroupElements elements_of(int64_t group) const;

  // Visits the elements [begin, end) in order.
  void for_each_run(int64_t begin, int64_t end, FunctionRef<void(const GroupRun&)> visit) const;

 private:
  GroupRun run_at(int64_t element) const;

  Shape shape_;
  Granularity granularity_;
  int64_t channels_ = 1;
  int64_t tiles_ = 1;
  int64_t channel_stride_;
};

}  // namespace samebits
