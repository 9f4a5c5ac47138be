#include "samebits/ops/conv/winograd.h"

#include "samebits/ops/conv/patches.h"
#include "samebits/ops/matmul/product_parts.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

constexpr int64_t kTaps = 9;

// Twice the transform of three taps.
std::array<int32_t, 4> spread(int32_t a, int32_t b, int32_t c) {
  return {2 * a, a + b + c, a - b + c, 2 * c};
}

// The window whose output pixels are the tiles.
Window tiles_of(Window window) {
  window.samples = 1;
  for (WindowAxis& axis : std::span(window.axes).subspan(1)) {
    axis.output = ceil_div(axis.output, 2);
    axis.kernel = 4;
    axis.stride = 2;
  }
  return window;
}

}  // namespace

bool Winograd::takes_filters(int64_t outputs, int64_t inputs) {
  // Four times any sum then fits in int32.
  constexpr int64_t kMostInputs = 512;
  constexpr int64_t kMostFilters = int64_t{256} * 256;
  return inputs % kPanelColumns == 0 && outputs % kPanelColumns == 0 &&
         std::min(inputs, outputs) >= 2 * kPanelColumns && inputs <= kMostInputs &&
         outputs <= kMostFilters / inputs;
}

bool Winograd::takes_window(const Window& window) {
  // In a smaller image, the filters would be read for too few tiles.
  constexpr int64_t kShortestSide = 8;
  const auto fits = [](const WindowAxis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.input_dilation == 1 &&
           axis.output >= kShortestSide;
  };
  const auto& [depth, height, width] = window.axes;
  return depth.input == 1 && depth.output == 1 && depth.kernel == 1 && depth.pad_before == 0 &&
         fits(height) && fits(width);
}

Winograd::Winograd(const Context& context, const Tensor& filters, const Quantization& quantization)
    : kernels_(&context.kernels),
      outputs_(filters.shape()[0]),
      inputs_(filters.shape()[2]),
      weights_(DType::kInt16, {kWinogradPlaces, outputs_, inputs_}),
      weight_sums_(outputs_) {
  const bool is_signed = filters.dtype() == DType::kInt8;
  for_each_index(context.pool, outputs_, kWinogradPlaces * inputs_, [&](int64_t output) {
    const auto zero_point =
        static_cast<int32_t>(quantization.zero_point_of(output % quantization.grouping().groups()));
    int16_t* column = weights_.data<int16_t>() + output / kPanelColumns * kPanelColumns * inputs_ +
                      output % kPanelColumns * 2;
    for (int64_t input = 0; input < inputs_; ++input) {
      std::array<int32_t, kTaps> taps{};
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        const uint8_t code = filters.data<uint8_t>()[(output * kTaps + tap) * inputs_ + input];
        taps[tap] = (is_signed ? static_cast<int8_t>(code) : code) - zero_point;
        weight_sums_[output] += taps[tap];
      }
      const std::array rows{spread(taps[0], taps[1], taps[2]), spread(taps[3], taps[4], taps[5]),
                            spread(taps[6], taps[7], taps[8])};
      for (int64_t x = 0; x < 4; ++x) {
        for (int64_t y = 0; const int32_t weight : spread(rows[0][x], rows[1][x], rows[2][x])) {
          column[(4 * y++ + x) * outputs_ * inputs_ + input / 2 * 2 * kPanelColumns + input % 2] =
              static_cast<int16_t>(weight);
        }
      }
    }
  });
}

void Winograd::run(ThreadPool& pool, const Window& window, const uint8_t* image,
                   RowQuantization parameters, const float* scales,
                   const ProductOutput& output) const {
  const Window tiles = tiles_of(window);
  const int64_t height = window.axes[1].output;
  const int64_t width = window.axes[2].output;
  const int64_t across = tiles.axes[2].output;
  for_each_product_part(
      pool, tiles.output_pixels(), kWinogradPlaces * inputs_, outputs_,
      [&](const ProductPart& part) {
        const auto [column, columns] = part.columns_of(outputs_);
        thread_local std::vector<WinogradLine> lines;
        lines.clear();
        for (int64_t done = 0, count = 0; done < part.rows; done += count) {
          const auto [y, x] = std::div(part.row + done, across);
          count = std::min({kBlockRows / 2, part.rows - done, across - x});
          for (int64_t side = 0; side < std::min<int64_t>(2, height - 2 * y); ++side) {
            lines.push_back(
                {done, side, std::min(2 * count, width - 2 * x),
                 output.from((2 * y + side) * width + 2 * x, column).for_kernel(scales + column)});
          }
        }
        const int64_t rows = round_up(part.rows, 2);
        BlockLayout layout;
        const auto words =
            layout.add<int16_t>(kWinogradPlaces * (rows * inputs_ + 2 * kPanelColumns));
        const auto sums =
            layout.add<int32_t>(kWinogradPlaces * (rows * kWinogradColumns + kPanelColumns));
        thread_local ReusedBuffer buffer;
        std::byte* memory = buffer.reserve(layout.bytes());
        TapFinder<uint8_t> finder(tiles, image, 0, inputs_);
        kernels_->winograd(
            {finder.find(part.row, part.rows, static_cast<uint8_t>(parameters.zero_point)), rows,
             parameters, weights_.data<int16_t>() + column * inputs_, outputs_ * inputs_,
             weight_sums_.data() + column, columns, lines.data(), std::ssize(lines),
             words.in(memory), sums.in(memory)});
      });
}

}  // namespace samebits
