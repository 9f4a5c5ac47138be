// Convolution of channels-last images, in float32 or on codes.
//
// A block of output pixels has its patches gathered into rows, which the matrix product takes. A
// float output is one chain of fused multiply-adds, over the taps in order and the channels within
// each. Depthwise filters have a kernel of their own, with the same arithmetic.
#pragma once
#include "samebits/ops/conv/window.h"
#include "samebits/ops/matmul/int8_matrix.h"

namespace samebits {

// Filters as [out, taps, in / groups], from a weight of [out, in / groups, kernel...] or, for a
// transposed convolution, [in, out / groups, kernel...].
Tensor filters_of(ThreadPool& pool, const Tensor& weight, int64_t groups, bool transposed);

struct CodeImages {
  const uint8_t* codes;
  // One for all samples, or one for each.
  std::span<const RowQuantization> parameters;
};

class Convolution {
 public:
  // Both take what filters_of gives, and keep nothing of it.
  Convolution(const Context& context, const Tensor& filters, int64_t groups);
  Convolution(const Context& context, const Int8Weights& filters, int64_t groups);

  int64_t outputs() const { return outputs_; }
  // These two are for quantized filters.
  const std::vector<float>& scales() const { return scales_; }
  int64_t largest_sum() const { return largest_sum_; }

  // The caller has checked that the window and the channels suit the filters.
  void run(ThreadPool& pool, const Window& window, const float* images,
           const Epilogue& output) const;
  void run(ThreadPool& pool, const Window& window, const CodeImages& images,
           const ProductOutput& output) const;

 private:
  Convolution(const Kernels& kernels, const Shape& filters, int64_t groups);

  int64_t depth() const { return taps_ * group_inputs_; }
  int64_t inputs() const { return groups_ * group_inputs_; }
  int64_t group_outputs() const { return outputs_ / groups_; }
  bool has_filter_for_each_channel() const {
    return groups_ > 1 && group_inputs_ == 1 && outputs_ == groups_;
  }

  void pack_depthwise(const Int8Weights& filters);
  void run_depthwise(ThreadPool& pool, const Window& window, const float* images,
                     const ProductOutput& output) const;
  void run_depthwise(ThreadPool& pool, const Window& window, const CodeImages& images,
                     const ProductOutput& output) const;
  void finish_depthwise(CodeDepthwise job, const ProductOutput& output) const;

  const Kernels* kernels_;
  int64_t outputs_;
  int64_t taps_;
  int64_t group_inputs_;
  int64_t groups_;
  // One for each group, unless it is depthwise.
  std::vector<Tensor> float_panels_;
  std::vector<Int8Matrix> matrices_;
  Tensor depthwise_;
  std::vector<int32_t> depthwise_sums_;
  std::vector<float> scales_;
  int64_t largest_sum_ = 0;
};

}  // namespace samebits
