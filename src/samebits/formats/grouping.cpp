#include "samebits/formats/grouping.h"

#include <algorithm>

#include "samebits/base/checked.h"

namespace samebits {

Grouping::Grouping(const Shape& shape, const Granularity& granularity)
    : shape_(shape), granularity_(granularity), channel_stride_(shape.count()) {
  if (granularity.axis) {
    const int axis = normalize_axis(*granularity.axis, shape.rank());
    granularity_.axis = axis;
    channels_ = shape[axis];
    channel_stride_ = shape.count(axis + 1, shape.rank());
  }
  if (granularity.tile_size) {
    if (*granularity.tile_size < 1) {
      throw ValueError("tile_size is ", *granularity.tile_size, "; it must be 1 or more");
    }
    if (shape.rank() == 0) {
      throw ValueError("tile_size splits the last axis, and a scalar has none");
    }
    if (granularity_.axis == shape.rank() - 1) {
      throw ValueError("axis ", *granularity.axis, " is the last axis of ", shape,
                       ", which tile_size splits; choose another axis, or no tile_size");
    }
    tiles_ = ceil_div(shape.back(), *granularity.tile_size);
  }
}

Shape Grouping::parameter_shape() const {
  if (granularity_.tile_size) {
    return {channels_, tiles_};
  }
  return granularity_.axis ? Shape{channels_} : Shape{};
}

GroupElements Grouping::elements_of(int64_t group) const {
  if (shape_.count() == 0) {
    return {0, 0, 0, 1, 0, 0};
  }
  const int64_t outer_stride = channels_ * channel_stride_;
  const int64_t outer = shape_.count() / outer_stride;
  const int64_t first = group / tiles_ * channel_stride_;
  if (!granularity_.tile_size) {
    return {first, channel_stride_, outer, 1, 0, outer_stride};
  }
  const int64_t column = group % tiles_ * *granularity_.tile_size;
  const int64_t rows = channel_stride_ / shape_.back();
  return {first + column, std::min(*granularity_.tile_size, shape_.back() - column),
          outer * rows,   rows,
          shape_.back(),  outer_stride};
}

GroupRun Grouping::run_at(int64_t element) const {
  const int64_t channel = element / channel_stride_ % channels_;
  if (granularity_.tile_size) {
    const int64_t tile_size = *granularity_.tile_size;
    const int64_t column = element % shape_.back();
    const int64_t count = std::min(tile_size - column % tile_size, shape_.back() - column);
    return {element, count, channel * tiles_ + column / tile_size, false};
  }
  if (channel_stride_ == 1) {
    return {element, channels_ - channel, channel, true};
  }
  return {element, channel_stride_ - element % channel_stride_, channel, false};
}

void Grouping::for_each_run(int64_t begin, int64_t end,
                            FunctionRef<void(const GroupRun&)> visit) const {
  while (begin < end) {
    GroupRun run = run_at(begin);
    run.count = std::min(run.count, end - begin);
    visit(run);
    begin += run.count;
  }
}

}  // namespace samebits
