// Convolution of channels-last images, in float32 or on codes.
//
// A block of output pixels has its patches gathered into rows, which the matrix product takes. A
// float output is one chain of fused multiply-adds, over the taps in order and the channels within
// each. Depthwise filters have a kernel of their own, with the same arithmetic.
#pragma once
#include "samebits/ops/conv/winograd.h"
#include "samebits/ops/matmul/packed_weight.h"

namespace samebits {

// Filters as [out, taps, in / groups], from a weight of [out, in / groups, kernel...] or, for a
// transposed convolution, [in, out / groups, kernel...].
Tensor filters_of(ThreadPool& pool, const Tensor& weight, int64_t groups, bool transposed);

// What int8 or uint8 filters mean. `scale` and `zero_point` each have one element, or one for each
// output; if they are absent, the scale is 1 and the zero point 0.
Quantization filter_quantization(const Tensor& filters, const Tensor& scale,
                                 const Tensor& zero_point);

enum class Images : uint8_t { kFloats, kCodes };

struct CodeImages {
  const uint8_t* codes;
  // One for all samples, or one for each.
  std::span<const RowQuantization> parameters;
};

// Output pixels, numbered through the whole batch.
struct PixelRange {
  int64_t first = 0;
  int64_t count = INT64_MAX;
  // For depthwise filters: the images start with this pixel, and end after the last that is read.
  int64_t first_input = 0;
};

class Convolution {
 public:
  // `filters` is what filters_of gives, and nothing of it is kept. Here they are floats of any
  // size.
  Convolution(const Context& context, const Tensor& filters, int64_t groups);
  // Here they are unpacked codes, with one scale or one for each output. Beside float images they
  // give the bytes of dequantizing them first.
  Convolution(const Context& context, const Tensor& filters, const Quantization& quantization,
              int64_t groups, Images images);

  // For Images::kCodes and the same arguments: whole images with a suitable window then take less
  // time, if the backend prefers_winograd. Winograd::takes_filters() must hold.
  void add_winograd(const Context& context, const Tensor& filters,
                    const Quantization& quantization) {
    winograd_.emplace(context, filters, quantization);
  }

  int64_t outputs() const { return outputs_; }
  // These two are for Images::kCodes.
  const std::vector<float>& scales() const { return scales_; }
  int64_t largest_sum() const { return largest_sum_; }

  // The caller has checked that the window and the channels suit the filters. `output` starts at
  // the first of the pixels.
  void run(ThreadPool& pool, const Window& window, const float* images, const Epilogue& output,
           PixelRange pixels = {}) const;
  void run(ThreadPool& pool, const Window& window, const CodeImages& images,
           const ProductOutput& output, PixelRange pixels = {}) const;

 private:
  int64_t depth() const { return taps_ * group_inputs_; }
  int64_t inputs() const { return groups_ * group_inputs_; }
  int64_t group_outputs() const { return outputs_ / groups_; }
  bool has_filter_for_each_channel() const {
    return groups_ > 1 && group_inputs_ == 1 && outputs_ == groups_;
  }

  void pack_float_depthwise(const Context& context, const PackedWeight& filters);
  void pack_code_depthwise(const Tensor& filters, const Quantization& quantization);
  void run_depthwise(ThreadPool& pool, const Window& window, const float* images,
                     const ProductOutput& output, PixelRange range) const;
  void run_depthwise(ThreadPool& pool, const Window& window, const CodeImages& images,
                     const ProductOutput& output, PixelRange range) const;
  void finish_depthwise(CodeDepthwise job, int64_t rows, const ProductOutput& output) const;

  const Kernels* kernels_;
  int64_t outputs_;
  int64_t taps_;
  int64_t group_inputs_;
  int64_t groups_;
  // One for each group, unless the depthwise kernels serve.
  std::vector<PackedWeight> matrices_;
  std::optional<Winograd> winograd_;
  Tensor depthwise_;
  Tensor depthwise_bytes_;
  std::vector<int32_t> depthwise_sums_;
  std::vector<float> scales_;
  int64_t largest_sum_ = 0;
};

}  // namespace samebits
