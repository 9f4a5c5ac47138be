#include "samebits/ops/media/image.h"

#include <cmath>
#include <numeric>

#include "samebits/base/error.h"
#include "samebits/base/float_mode.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

constexpr int kWeightBits = 22;
constexpr int64_t kWeightOne = int64_t{1} << kWeightBits;
constexpr int64_t kByteValues = 256;
constexpr int64_t kLongestSide = int64_t{1} << 30;

// The weights of consecutive source pixels in one output pixel.
struct PixelTaps {
  int64_t first = 0;
  std::vector<int32_t> weights;
};

// One axis: `source` pixels become `resized`, of which `count` are kept, from `start`.
struct Axis {
  int64_t source;
  int64_t resized;
  int64_t start;
  int64_t count;
};

struct Pixels {
  const uint8_t* data;
  int64_t row_bytes;
  int64_t channels;
};

double triangle(double x) { return x < 1 ? 1 - x : 0; }

// Keys' kernel, with a = -1/2.
double cubic(double x) {
  if (x < 1) {
    return (1.5 * x - 2.5) * x * x + 1;
  }
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

std::vector<PixelTaps> filtered_taps(const Axis& axis, double (*kernel)(double), double radius) {
  const double step = static_cast<double>(axis.source) / static_cast<double>(axis.resized);
  const double width = std::max(step, 1.0);
  const double reach = radius * width;
  std::vector<PixelTaps> all(axis.count);
  std::vector<double> weights;
  const int64_t end = std::min(axis.start + axis.count, axis.resized);
  for (int64_t index = std::max<int64_t>(axis.start, 0); index < end; ++index) {
    PixelTaps& taps = all[index - axis.start];
    const double centre = (static_cast<double>(index) + 0.5) * step;
    taps.first = static_cast<int64_t>(std::max(centre - reach + 0.5, 0.0));
    const auto last =
        static_cast<int64_t>(std::min(centre + reach + 0.5, static_cast<double>(axis.source)));
    weights.clear();
    for (int64_t at = taps.first; at < last; ++at) {
      weights.push_back(kernel(std::abs((static_cast<double>(at) - centre + 0.5) * (1 / width))));
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (const double weight : weights) {
      const double fixed = weight / total * kWeightOne;
      taps.weights.push_back(static_cast<int32_t>(fixed + std::copysign(0.5, fixed)));
    }
  }
  return all;
}

std::vector<PixelTaps> nearest_taps(const Axis& axis) {
  const double step = static_cast<double>(axis.source) / static_cast<double>(axis.resized);
  std::vector<PixelTaps> all(axis.count);
  // Summed step by step, as in Pillow: a product would fall on the other side of some borders.
  double centre = step / 2;
  for (int64_t index = 0; index < std::min(axis.start + axis.count, axis.resized); ++index) {
    if (index >= axis.start) {
      PixelTaps& taps = all[index - axis.start];
      taps.first = std::min(static_cast<int64_t>(centre), axis.source - 1);
      taps.weights.push_back(kWeightOne);
    }
    centre += step;
  }
  return all;
}

std::vector<PixelTaps> taps_of(const Axis& axis, const std::string& filter) {
  if (filter == "nearest") {
    return nearest_taps(axis);
  }
  if (filter == "bilinear") {
    return filtered_taps(axis, triangle, 1);
  }
  if (filter == "bicubic") {
    return filtered_taps(axis, cubic, 2);
  }
  throw ValueError("the filter is '", filter, "'; it must be nearest, bilinear or bicubic");
}

// Returns the source pixels that the taps read, as first and count, and renumbers them from 0.
std::pair<int64_t, int64_t> narrow(std::vector<PixelTaps>& all) {
  int64_t first = kLongestSide;
  int64_t end = 0;
  for (const PixelTaps& taps : all) {
    if (!taps.weights.empty()) {
      first = std::min(first, taps.first);
      end = std::max(end, taps.first + std::ssize(taps.weights));
    }
  }
  for (PixelTaps& taps : all) {
    taps.first = taps.weights.empty() ? 0 : taps.first - first;
  }
  return {first, end - first};
}

uint8_t weigh(const PixelTaps& taps, const uint8_t* line, int64_t stride) {
  int64_t sum = kWeightOne / 2;
  int64_t at = taps.first * stride;
  for (const int64_t weight : taps.weights) {
    sum += weight * line[at];
    at += stride;
  }
  return static_cast<uint8_t>(std::clamp<int64_t>(sum >> kWeightBits, 0, kByteValues - 1));
}

Pixels view_of(const Tensor& image) {
  return {image.data<uint8_t>(), image.shape()[1] * image.shape()[2], image.shape()[2]};
}

Tensor resample_across(ThreadPool& pool, const Pixels& from, int64_t rows,
                       const std::vector<PixelTaps>& columns) {
  Tensor image(DType::kUInt8, {rows, std::ssize(columns), from.channels});
  const int64_t row_bytes = std::ssize(columns) * from.channels;
  for_each_index(pool, rows, from.row_bytes, [&](int64_t row) {
    uint8_t* to = image.data<uint8_t>() + row * row_bytes;
    for (const PixelTaps& taps : columns) {
      for (int64_t channel = 0; channel < from.channels; ++channel) {
        *to++ = weigh(taps, from.data + row * from.row_bytes + channel, from.channels);
      }
    }
  });
  return image;
}

Tensor resample_down(ThreadPool& pool, const Pixels& from, int64_t columns,
                     const std::vector<PixelTaps>& rows) {
  Tensor image(DType::kUInt8, {std::ssize(rows), columns, from.channels});
  const int64_t row_bytes = columns * from.channels;
  for_each_index(pool, std::ssize(rows), row_bytes, [&](int64_t row) {
    uint8_t* to = image.data<uint8_t>() + row * row_bytes;
    for (int64_t i = 0; i < row_bytes; ++i) {
      to[i] = weigh(rows[row], from.data + i, from.row_bytes);
    }
  });
  return image;
}

Tensor resample(ThreadPool& pool, const Tensor& image, const Axis& down, const Axis& across,
                const std::string& filter) {
  std::vector<PixelTaps> rows = taps_of(down, filter);
  std::vector<PixelTaps> columns = taps_of(across, filter);
  const auto [top, height] = narrow(rows);
  const auto [left, width] = narrow(columns);
  Pixels window = view_of(image);
  window.data += top * window.row_bytes + left * window.channels;
  // The order changes the rounding. This is Pillow 13's.
  if (down.source - down.resized > 2 * std::max<int64_t>(across.source - across.resized, 0)) {
    const Tensor lower = resample_down(pool, window, width, rows);
    return resample_across(pool, view_of(lower), down.count, columns);
  }
  const Tensor narrower = resample_across(pool, window, height, columns);
  return resample_down(pool, view_of(narrower), across.count, rows);
}

void check_size(const ImageSize& size, const char* what) {
  if (std::min(size[0], size[1]) < 1 || std::max(size[0], size[1]) > kLongestSide) {
    throw ValueError(what, " is ", size[0], " by ", size[1], " pixels; a side must be from 1 to ",
                     kLongestSide);
  }
}

ImageSize resized_size(const ImageSize& source, const ImageRecipe& recipe) {
  if (recipe.resize == "none") {
    return source;
  }
  if (recipe.resize == "stretch") {
    return recipe.size;
  }
  if (recipe.resize == "shortest") {
    const int64_t shorter = std::min(source[0], source[1]);
    return {recipe.size[0] * source[0] / shorter, recipe.size[0] * source[1] / shorter};
  }
  if (recipe.resize == "cover") {
    const auto height = static_cast<double>(source[0]);
    const auto width = static_cast<double>(source[1]);
    const double ratio = std::min(height / static_cast<double>(recipe.size[0]),
                                  width / static_cast<double>(recipe.size[1]));
    return {std::llrint(height / ratio), std::llrint(width / ratio)};
  }
  throw ValueError("resize is '", recipe.resize, "'; it must be none, stretch, shortest or cover");
}

int64_t crop_start(int64_t margin, bool rounds) {
  if (!rounds) {
    return margin >> 1;
  }
  return margin < 0 ? margin / 2 : std::llrint(static_cast<double>(margin) / 2);
}

float for_channel(const std::vector<double>& values, int64_t channel, int64_t channels) {
  if (values.size() != 1 && std::ssize(values) != channels) {
    throw ValueError("a mean or std has ", values.size(), " numbers, and the image has ", channels,
                     " channels");
  }
  return static_cast<float>(values[values.size() == 1 ? 0 : channel]);
}

// What each byte of a channel becomes.
std::array<float, kByteValues> levels_of(const ImageRecipe& recipe, int64_t channel,
                                         int64_t channels) {
  std::array<float, kByteValues> levels{};
  for (int byte = 0; byte < kByteValues; ++byte) {
    levels[byte] = static_cast<float>(byte * recipe.scale);
  }
  for (const auto& [means, deviations] : recipe.steps) {
    const float mean = for_channel(means, channel, channels);
    const float deviation = for_channel(deviations, channel, channels);
    for (float& level : levels) {
      level = (level - mean) / deviation;
    }
  }
  return levels;
}

}  // namespace

Tensor prepare_image(const Context& context, const Tensor& pixels, const ImageRecipe& recipe) {
  const StandardFloatMode mode;
  if (pixels.dtype() != DType::kUInt8 || pixels.rank() != 3 || pixels.count() == 0) {
    throw ValueError("the image is ", name_of(pixels.dtype()), " ", pixels.shape(),
                     "; it must be uint8 [height, width, channels], and not empty");
  }
  const ImageSize source{pixels.shape()[0], pixels.shape()[1]};
  check_size(source, "the image");
  check_size(recipe.size, "the size");
  check_size(recipe.crop, "the crop");
  const ImageSize resized = resized_size(source, recipe);
  check_size(resized, "the resized image");
  const auto axis = [&](int index) {
    const int64_t start = crop_start(resized[index] - recipe.crop[index], recipe.rounds_crop);
    return Axis{source[index], resized[index], start, recipe.crop[index]};
  };
  const Tensor cropped = resample(context.pool, pixels, axis(0), axis(1), recipe.filter);

  const int64_t channels = pixels.shape()[2];
  const int64_t area = recipe.crop[0] * recipe.crop[1];
  Tensor output(DType::kFloat32, {channels, recipe.crop[0], recipe.crop[1]});
  for (int64_t channel = 0; channel < channels; ++channel) {
    const std::array<float, kByteValues> levels = levels_of(recipe, channel, channels);
    float* plane = output.data<float>() + channel * area;
    for (int64_t i = 0; i < area; ++i) {
      plane[i] = levels[cropped.data<uint8_t>()[i * channels + channel]];
    }
  }
  return output;
}

}  // namespace samebits
