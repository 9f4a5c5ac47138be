#include "samebits/nodes/window_settings.h"

#include "samebits/base/checked.h"

namespace samebits {

namespace {

// So that no product of two settings overflows.
constexpr int64_t kLargestSetting = int64_t{1} << 24;

Shape list_of(const Attributes& attributes, const char* name, int count, int64_t smallest) {
  const Ints* list = attributes.find_as<Ints>(name);
  if (list == nullptr || list->empty()) {
    return Shape::filled(count, smallest);
  }
  const auto is_bad = [=](int64_t value) { return value < smallest || value > kLargestSetting; };
  if (std::ssize(*list) != count || std::ranges::any_of(*list, is_bad)) {
    throw ValueError(name, " is [", join(*list), "]; it must be ", count, " numbers from ",
                     smallest, " to ", kLargestSetting);
  }
  return Shape(*list);
}

int64_t extent_of(const WindowAxis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

}  // namespace

WindowSettings::WindowSettings(const Attributes& attributes, const Shape& kernel, bool transposed)
    : rank_(kernel.rank()),
      transposed_(transposed),
      ceil_mode_(attributes.integer("ceil_mode", 0) != 0) {
  if (rank_ > kMaxWindowRank || std::ranges::any_of(kernel, [](int64_t size) {
        return size < 1 || size > kLargestSetting;
      })) {
    throw ValueError("the kernel has shape ", kernel, "; it may have up to ", kMaxWindowRank,
                     " axes, of 1 to ", kLargestSetting, " taps");
  }
  if (const Ints* declared = attributes.find_as<Ints>("kernel_shape");
      declared != nullptr && Shape(*declared) != kernel) {
    throw ValueError("kernel_shape is ", Shape(*declared), ", but the weight's kernel is ", kernel);
  }
  const std::string_view mode = attributes.text("auto_pad", "NOTSET");
  if (mode == "SAME_UPPER" || mode == "SAME_LOWER") {
    padding_ = mode == "SAME_UPPER" ? Padding::kSameUpper : Padding::kSameLower;
  } else if (mode != "NOTSET" && mode != "VALID" && !mode.empty()) {
    throw ValueError("auto_pad is '", mode,
                     "'; it must be NOTSET, SAME_UPPER, SAME_LOWER or VALID");
  }
  const Shape strides = list_of(attributes, "strides", rank_, 1);
  const Shape dilations = list_of(attributes, "dilations", rank_, 1);
  const Shape pads =
      mode == "VALID" ? Shape::filled(2 * rank_, 0) : list_of(attributes, "pads", 2 * rank_, 0);
  for (int axis = 0; axis < rank_; ++axis) {
    axes_[axis] = {.kernel = kernel[axis],
                   .stride = strides[axis],
                   .dilation = dilations[axis],
                   .pad_before = pads[axis],
                   .pad_after = pads[rank_ + axis]};
  }
  output_padding_ = list_of(attributes, "output_padding", rank_, 0);
  if (const Ints* sizes = attributes.find_as<Ints>("output_shape");
      sizes != nullptr && !sizes->empty()) {
    output_shape_ = list_of(attributes, "output_shape", rank_, 1);
  }
}

WindowAxis WindowSettings::resolve(int axis, int64_t input) const {
  if (transposed_) {
    return resolve_transposed(axis, input);
  }
  WindowAxis result = axes_[axis];
  result.input = input;
  if (padding_ != Padding::kGiven) {
    result.output = ceil_div(input, result.stride);
    const int64_t total =
        std::max<int64_t>((result.output - 1) * result.stride - input + extent_of(result), 0);
    result.pad_before = padding_ == Padding::kSameUpper ? total / 2 : total - total / 2;
    result.pad_after = total - result.pad_before;
    return result;
  }
  const int64_t padded = checked_add(input, result.pad_before + result.pad_after);
  const int64_t room = checked_add(padded - extent_of(result), ceil_mode_ ? result.stride - 1 : 0);
  if (room < 0) {
    throw ValueError("an axis has ", padded, " pixels with its padding, and the kernel spans ",
                     extent_of(result));
  }
  result.output = room / result.stride + 1;
  // No window starts in the padding at the end.
  if (ceil_mode_ && (result.output - 1) * result.stride >= input + result.pad_before) {
    --result.output;
  }
  return result;
}

WindowAxis WindowSettings::resolve_transposed(int axis, int64_t input) const {
  const WindowAxis& given = axes_[axis];
  const int64_t full =
      checked_add(checked_mul(given.stride, input - 1), output_padding_[axis] + extent_of(given));
  int64_t output = full - given.pad_before - given.pad_after;
  int64_t cut = given.pad_before;
  if (output_shape_.rank() > 0 || padding_ != Padding::kGiven) {
    output = output_shape_.rank() > 0 ? output_shape_[axis] : checked_mul(input, given.stride);
    const int64_t total = std::max<int64_t>(full - output, 0);
    cut = padding_ == Padding::kSameUpper ? total / 2 : total - total / 2;
  }
  if (input < 1 || output < 1) {
    throw ValueError("an axis of ", input, " pixels gives ", output,
                     " with this padding; both must be at least 1");
  }
  return {input, output, given.kernel, 1, given.dilation, given.stride, extent_of(given) - 1 - cut,
          0};
}

Dims WindowSettings::output_sizes(const Dims& input) const {
  Dims sizes;
  for (int axis = 0; axis < rank_; ++axis) {
    const WindowAxis& given = axes_[axis];
    if (input[axis].is_constant()) {
      sizes.emplace_back(resolve(axis, input[axis].value()).output);
    } else if (transposed_ || ceil_mode_) {
      sizes.push_back(Dim::unknown());
    } else {
      const int64_t shortfall =
          padding_ == Padding::kGiven ? extent_of(given) - given.pad_before - given.pad_after : 1;
      sizes.push_back(floor_quotient(input[axis], given.stride - shortfall, given.stride));
    }
  }
  return sizes;
}

Window WindowSettings::window(int64_t samples, const Shape& input) const {
  Window result{samples};
  for (int axis = 0; axis < rank_; ++axis) {
    result.axes[kMaxWindowRank - rank_ + axis] = resolve(axis, input[axis]);
  }
  return result;
}

}  // namespace samebits
