#include "samebits/ops/conv/convolution.h"

#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/ops/conv/patches.h"
#include "samebits/ops/matmul/product_parts.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

static_assert(kPatchSlack <= CodeBlock::kSlack);

template <typename T>
PixelSource channels_of(const T* images, const Window& window, int64_t channels, int64_t first,
                        int64_t count) {
  constexpr int64_t kSize = sizeof(T);
  const auto* bytes = reinterpret_cast<const std::byte*>(images);
  return {bytes + first * kSize, count * kSize, channels * kSize,
          bytes + window.samples * window.input_pixels() * channels * kSize};
}

RowQuantization parameters_of(const CodeImages& images, int64_t sample) {
  return images.parameters[images.parameters.size() == 1 ? 0 : sample];
}

PixelRange within(const Window& window, PixelRange pixels) {
  return {pixels.first,
          std::min(pixels.count, window.samples * window.output_pixels() - pixels.first),
          pixels.first_input};
}

// Calls body(sample, taps, its first pixel's place in the range, its pixels) for blocks that each
// lie within one sample. `fill_of(sample)` gives the padding.
template <typename T, typename FillOf, typename Body>
void for_each_pixel_block(ThreadPool& pool, const Window& window, PixelRange range, const T* images,
                          int64_t channels, FillOf fill_of, Body body) {
  const int64_t area = window.output_pixels();
  pool.for_ranges(range.count, channels, [&](int64_t begin, int64_t end) {
    TapFinder<T> finder(window, images, range.first_input, channels);
    for (int64_t count = 0; begin < end; begin += count) {
      const auto [sample, pixel] = std::div(range.first + begin, area);
      count = std::min({kBlockRows, end - begin, area - pixel});
      body(sample, finder.find(range.first + begin, count, fill_of(sample)), begin, count);
    }
  });
}

}  // namespace

Tensor filters_of(ThreadPool& pool, const Tensor& weight, int64_t groups, bool transposed) {
  const int64_t first = weight.shape()[0];
  const int64_t second = weight.shape()[1];
  const int64_t taps = weight.shape().count(2, weight.rank());
  if (!transposed) {
    return transpose(pool, weight.reshaped({first, second, taps}), {0, 2, 1});
  }
  // It is a convolution with the taps reversed, over an input that is spread out by the stride.
  const int64_t group_inputs = first / groups;
  Tensor filters(weight.dtype(), {groups, second, taps, group_inputs});
  if (filters.count() > 0) {
    copy_strided(pool, weight.data() + (taps - 1) * size_of(weight.dtype()),
                 {group_inputs * second * taps, taps, -1, second * taps}, filters);
  }
  return filters.reshaped({groups * second, taps, group_inputs});
}

Quantization filter_quantization(const Tensor& filters, const Tensor& scale,
                                 const Tensor& zero_point) {
  const int64_t outputs = filters.shape()[0];
  Tensor scales(DType::kFloat32, {outputs});
  Tensor zero_points(DType::kInt64, {outputs});
  for (int64_t i = 0; i < outputs; ++i) {
    scales.data<float>()[i] = scale ? scale.data<float>()[i % scale.count()] : 1;
    zero_points.data<int64_t>()[i] = zero_point ? zero_point.integer_at(i % zero_point.count()) : 0;
  }
  return Quantization::as_stored(format_of(filters.dtype()), {filters.shape(), {0, {}}}, scales,
                                 zero_points);
}

Convolution::Convolution(const Context& context, const Tensor& filters, int64_t groups)
    : Convolution(context, filters, QTensor::of_floats(filters), groups, Images::kFloats) {}

Convolution::Convolution(const Context& context, const Tensor& filters,
                         const Quantization& quantization, int64_t groups, Images images)
    : kernels_(&context.kernels),
      outputs_(filters.shape()[0]),
      taps_(filters.shape()[1]),
      group_inputs_(filters.shape()[2]),
      groups_(groups) {
  const auto packed = [&](int64_t first, int64_t count) {
    const std::byte* corner = filters.data() + first * depth() * size_of(filters.dtype());
    return PackedWeight(context, {corner, depth(), count, 1, depth()}, quantization, first,
                        images == Images::kCodes ? std::optional(InputTiles{}) : std::nullopt);
  };
  if (images == Images::kCodes) {
    for (int64_t output = 0; output < outputs_; ++output) {
      scales_.push_back(quantization.scale_of(output % quantization.grouping().groups()));
    }
    largest_sum_ = samebits::largest_sum(depth(), true);
  }
  if (has_filter_for_each_channel() && images == Images::kFloats) {
    pack_float_depthwise(context, packed(0, outputs_));
  } else if (has_filter_for_each_channel() && outputs_ >= kPanelColumns &&
             largest_sum_ <= INT32_MAX) {
    pack_code_depthwise(filters, quantization);
  } else {
    largest_sum_ = 0;
    for (int64_t first = 0; first < outputs_; first += group_outputs()) {
      matrices_.push_back(packed(first, group_outputs()));
      largest_sum_ = std::max(largest_sum_, matrices_.back().largest_sum());
    }
  }
}

// Depthwise filters are tiny beside their images, so they are widened to float32.
void Convolution::pack_float_depthwise(const Context& context, const PackedWeight& filters) {
  Tensor rows(DType::kFloat32, {outputs_, taps_});
  for (int64_t channel = 0; channel < outputs_; ++channel) {
    filters.read_row(channel, rows.data<float>() + channel * taps_);
  }
  depthwise_ = transpose(context.pool, rows, {1, 0});
}

void Convolution::pack_code_depthwise(const Tensor& filters, const Quantization& quantization) {
  depthwise_ = Tensor::zeros(DType::kInt16, {ceil_div(taps_, 2), outputs_, 2});
  depthwise_sums_.resize(outputs_);
  Tensor bytes(DType::kInt8, {taps_, outputs_});
  bool are_bytes = true;
  for (int64_t channel = 0; channel < outputs_; ++channel) {
    const int64_t zero_point =
        quantization.zero_point_of(channel % quantization.grouping().groups());
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const auto weight =
          static_cast<int16_t>(filters.integer_at(channel * taps_ + tap) - zero_point);
      depthwise_.data<int16_t>()[(tap / 2 * outputs_ + channel) * 2 + tap % 2] = weight;
      depthwise_sums_[channel] += weight;
      bytes.data<int8_t>()[tap * outputs_ + channel] = static_cast<int8_t>(weight);
      are_bytes = are_bytes && weight >= INT8_MIN && weight <= INT8_MAX;
    }
  }
  depthwise_bytes_ = are_bytes ? bytes : Tensor();
}

void Convolution::run(ThreadPool& pool, const Window& window, const float* images,
                      const Epilogue& output, PixelRange pixels) const {
  pixels = within(window, pixels);
  if (depthwise_) {
    run_depthwise(pool, window, images, ProductOutput(output), pixels);
    return;
  }
  for_each_product_part(pool, pixels.count, depth(), group_outputs(), [&](const ProductPart& part) {
    const auto [column, columns] = part.columns_of(group_outputs());
    const int64_t first = pixels.first + part.row;
    for (int64_t group = 0; group < groups_; ++group) {
      StridedRows rows{};
      if (window.is_pointwise()) {
        rows = {images + first * inputs() + group * group_inputs_, inputs()};
      } else {
        constexpr int64_t kSize = sizeof(float);
        const int64_t stride =
            (ceil_div(depth() * kSize + kPatchSlack, kAlignment) | 1) * kAlignment;
        std::byte* patches = thread_scratch(checked_mul(part.rows, stride));
        gather_patches(
            window, first, first + part.rows,
            channels_of(images, window, inputs(), group * group_inputs_, group_inputs_),
            [](int64_t) { return 0; }, patches, stride);
        rows = {reinterpret_cast<const float*>(patches), stride / kSize};
      }
      matrices_[group].multiply(
          rows, part.rows, column, columns,
          ProductOutput(output).from(part.row, group * group_outputs() + column).floats());
    }
  });
}

void Convolution::run(ThreadPool& pool, const Window& window, const CodeImages& images,
                      const ProductOutput& output, PixelRange pixels) const {
  pixels = within(window, pixels);
  if (depthwise_) {
    run_depthwise(pool, window, images, output, pixels);
    return;
  }
  const int64_t area = window.output_pixels();
  if (winograd_ && Winograd::takes_window(window) && pixels.count == window.samples * area &&
      !output.is_wide()) {
    for (int64_t sample = 0; sample < window.samples; ++sample) {
      winograd_->run(pool, window, images.codes + sample * window.input_pixels() * inputs(),
                     parameters_of(images, sample), scales_.data(), output.from(sample * area, 0));
    }
    return;
  }
  for_each_product_part(pool, pixels.count, depth(), group_outputs(), [&](const ProductPart& part) {
    const auto [column, columns] = part.columns_of(group_outputs());
    const int64_t first = pixels.first + part.row;
    for (int64_t group = 0; group < groups_; ++group) {
      CodeBlock block(part.rows, depth());
      if (window.is_pointwise()) {
        block.take_rows(images.codes + first * inputs() + group * group_inputs_, inputs());
      } else {
        gather_patches(
            window, first, first + part.rows,
            channels_of(images.codes, window, inputs(), group * group_inputs_, group_inputs_),
            [&](int64_t sample) { return parameters_of(images, sample).zero_point; },
            reinterpret_cast<std::byte*>(block.row(0)), block.stride());
      }
      for (int64_t row = 0; images.parameters.size() > 1 && row < part.rows;) {
        const int64_t sample = (first + row) / area;
        const int64_t end = std::min(part.rows, (sample + 1) * area - first);
        std::fill_n(&block.parameters(row), end - row, parameters_of(images, sample));
        row = end;
      }
      images.parameters.size() > 1 ? block.seal() : block.seal(images.parameters[0]);
      matrices_[group].multiply(block, 0, column, columns,
                                output.from(part.row, group * group_outputs() + column));
    }
  });
}

void Convolution::run_depthwise(ThreadPool& pool, const Window& window, const float* images,
                                const ProductOutput& output, PixelRange range) const {
  for_each_pixel_block(
      pool, window, range, images, outputs_, [](int64_t) { return 0.0F; },
      [&](int64_t, const TapRuns<float>& taps, int64_t row, int64_t) {
        kernels_->float_depthwise({taps, depthwise_.data<float>(), output.from(row, 0).floats()});
      });
}

void Convolution::run_depthwise(ThreadPool& pool, const Window& window, const CodeImages& images,
                                const ProductOutput& output, PixelRange range) const {
  for_each_pixel_block(
      pool, window, range, images.codes, outputs_,
      [&](int64_t sample) {
        return static_cast<uint8_t>(parameters_of(images, sample).zero_point);
      },
      [&](int64_t sample, const TapRuns<uint8_t>& taps, int64_t row, int64_t rows) {
        finish_depthwise({taps,
                          parameters_of(images, sample),
                          depthwise_.data<int16_t>(),
                          depthwise_bytes_.data<int8_t>(),
                          depthwise_sums_.data(),
                          {}},
                         rows, output.from(row, 0));
      });
}

void Convolution::finish_depthwise(CodeDepthwise job, int64_t rows,
                                   const ProductOutput& output) const {
  if (!output.is_wide()) {
    job.finish = output.for_kernel(scales_.data());
    kernels_->code_depthwise(job);
    return;
  }
  std::vector<int32_t> sums(rows * outputs_);
  job.finish = ProductOutput(sums.data(), outputs_).for_kernel(nullptr);
  kernels_->code_depthwise(job);
  const std::vector<int64_t> wide(sums.begin(), sums.end());
  for (int64_t row = 0; row < rows; ++row) {
    output.from(row, 0).finish_row(*kernels_, std::span(wide).subspan(row * outputs_, outputs_),
                                   job.parameters.scale, scales_.data());
  }
}

}  // namespace samebits
