#include "samebits/quantize/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/matmul/add_product.h"
#include "samebits/ops/strided.h"
#include "samebits/quantize/smoothing.h"

namespace samebits {

namespace {

constexpr int64_t kBlock = 64;
// Each channel's energy is raised by this share, and by more where samples are few: that keeps the
// matrix positive definite, and chance correlations from being believed.
constexpr float kLeastDamping = 0.05F;
constexpr float kDampingPerChannel = 6;
// As a share of the largest energy.
constexpr float kSmallestEnergy = 1e-12F;

// An odd number of cache lines keeps the rows out of each other's cache sets.
int64_t padded_stride(int64_t count) { return round_up(count, kPanelColumns) | kPanelColumns; }

WeightView<float> view_of(const Tensor& matrix) {
  return matrix_view(matrix.data<float>(), matrix.shape()[0], matrix.shape()[1], matrix.shape()[1]);
}

// A few huge samples would be all that is fitted, so none counts for more than some median ones.
void limit_large_samples(const Kernels& kernels, LayerSamples& samples) {
  constexpr double kMostMedians = 4;
  const std::vector<double> energies = relative_energies(samples.inputs);
  for (int64_t row = 0; row < std::ssize(energies); ++row) {
    for (Tensor* part : {&samples.inputs, &samples.input_errors, &samples.residual_errors}) {
      if (*part && energies[row] > kMostMedians) {
        const auto factor = static_cast<float>(std::sqrt(kMostMedians / energies[row]));
        float* own = part->data<float>() + row * part->shape()[1];
        kernels.binary(Binary::kMul, own, 1, &factor, 0, part->shape()[1], own);
      }
    }
  }
}

}  // namespace

Gptq::Gptq(const Context& context, LayerSamples samples, int64_t outputs)
    : samples_(std::move(samples)),
      size_(samples_.inputs.shape()[1]),
      stride_(padded_stride(size_)),
      order_(size_),
      upper_(size_ * stride_) {
  limit_large_samples(context.kernels, samples_);
  const WeightView<float> inputs = view_of(samples_.inputs);
  std::vector<double> energies(size_);
  for (int64_t sample = 0; sample < inputs.depth; ++sample) {
    for (int64_t k = 0; k < size_; ++k) {
      energies[k] += static_cast<double>(inputs.at(sample, k)) * inputs.at(sample, k);
    }
  }
  std::iota(order_.begin(), order_.end(), 0);
  std::stable_sort(order_.begin(), order_.end(),
                   [&](int64_t a, int64_t b) { return energies[a] < energies[b]; });
  unit_ = static_cast<float>(1 / std::sqrt(std::max(energies[order_.back()], 1e-40)));
  for_each_index(context.pool, inputs.depth, size_, [&](int64_t sample) {
    float* row = samples_.inputs.data<float>() + sample * size_;
    const std::vector<float> given(row, row + size_);
    std::ranges::transform(order_, row, [&](int64_t k) { return given[k] * unit_; });
  });
  add_product(context, 1, transposed_view(inputs), inputs, {upper_.data(), stride_, true});
  factor(context, kLeastDamping + kDampingPerChannel * static_cast<float>(size_) /
                                      static_cast<float>(std::max<int64_t>(inputs.depth, 1)));
  if (samples_.input_errors && !samples_.residual_errors && outputs > size_) {
    drift_.resize(size_ * size_);
    add_product(context, unit_, transposed_view(inputs), view_of(samples_.input_errors),
                {drift_.data(), size_});
  }
}

// Cholesky's factorization, in place, a block of rows at a time.
void Gptq::factor(const Context& context, float damping) {
  for (int64_t k = 0; k < size_; ++k) {
    float& energy = upper_[k * stride_ + k];
    energy += damping * energy + kSmallestEnergy;
  }
  for (int64_t first = 0; first < size_; first += kBlock) {
    solve_block(context.kernels, first, &upper_[first * stride_ + first], stride_, size_ - first,
                true);
    if (const int64_t end = first + kBlock; end < size_) {
      const WeightView<float> done = matrix_view(upper(first, end), kBlock, size_ - end, stride_);
      add_product(context, -1, transposed_view(done), done,
                  {&upper_[end * stride_ + end], stride_, true});
    }
  }
}

// Multiplies a block of rows by the inverse of the transposed diagonal block of U at `first`. If
// `is_factor`, those are U's own rows, and that block is made on the way.
void Gptq::solve_block(const Kernels& kernels, int64_t first, float* rows, int64_t stride,
                       int64_t count, bool is_factor) const {
  for (int64_t k = 0; k < std::min(kBlock, size_ - first); ++k) {
    std::array<float, kBlock> shares{};
    for (int64_t j = 0; j < k; ++j) {
      shares[j] = -*upper(first + j, first + k);
    }
    float* own = rows + k * stride;
    kernels.add_scaled_rows({rows, stride}, shares.data(), k, round_up(count, kPanelColumns), own);
    const float pivot =
        is_factor ? std::sqrt(std::max(own[k], kSmallestEnergy)) : *upper(first + k, first + k);
    kernels.binary(Binary::kDiv, own, 1, &pivot, 0, count, own);
    if (is_factor) {
      std::fill_n(own, k, 0.0F);
      own[k] = pivot;
    }
  }
}

// Z, as [channels][stride].
std::vector<float> Gptq::pull(const Context& context, const Tensor& rows, int64_t first_output,
                              int64_t stride) const {
  const int64_t count = rows.shape()[0];
  const int64_t samples = samples_.inputs.shape()[0];
  const WeightView<float> weights = transposed_view(view_of(rows));
  std::vector<float> sums(size_ * stride);
  if (!drift_.empty()) {
    add_product(context, 1, matrix_view(drift_.data(), size_, size_, size_), weights,
                {sums.data(), stride});
  } else {
    std::vector<float> lost(samples * stride);
    const Tensor& residual = samples_.residual_errors;
    for (int64_t sample = 0; residual && sample < samples; ++sample) {
      std::copy_n(residual.data<float>() + sample * residual.shape()[1] + first_output, count,
                  &lost[sample * stride]);
    }
    add_product(context, 1, view_of(samples_.input_errors), weights, {lost.data(), stride});
    add_product(context, unit_, transposed_view(view_of(samples_.inputs)),
                matrix_view(lost.data(), samples, count, stride), {sums.data(), stride});
  }
  for (int64_t first = 0; first < size_; first += kBlock) {
    solve_block(context.kernels, first, &sums[first * stride], stride, count, false);
    if (const int64_t end = first + kBlock; end < size_) {
      add_product(context, -1,
                  transposed_view(matrix_view(upper(first, end), kBlock, size_ - end, stride_)),
                  matrix_view(&sums[first * stride], kBlock, count, stride),
                  {&sums[end * stride], stride});
    }
  }
  return sums;
}

// Works on transposed matrices, [channels][outputs], so that each step is a run of memory.
class Gptq::Rounding {
 public:
  // `sums` is Z, or empty for zeros.
  Rounding(const Context& context, const Gptq& gptq, const Tensor& rows,
           const Quantization& quantization, std::vector<float> sums)
      : context_(context),
        gptq_(gptq),
        format_(quantization.format()),
        has_float_zero_points_(quantization.has_float_zero_point()),
        tile_size_(quantization.granularity().tile_size.value_or(gptq.size_)),
        count_(rows.shape()[0]),
        stride_(padded_stride(count_)),
        weights_(transpose(context.pool, rows, {1, 0})),
        scales_(transpose(context.pool, quantization.float_scales(), {1, 0})),
        zero_points_(transpose(
            context.pool, cast(context.pool, quantization.zero_point(), DType::kFloat32), {1, 0})),
        codes_(format_.unpacked, weights_.shape()),
        sums_(std::move(sums)),
        errors_(kBlock * stride_),
        losses_(ceil_div(count_, kTrellisOutputs)) {
    const int64_t size = gptq.size_;
    sums_.resize(size * stride_);
    for (int64_t first = (size - 1) / kBlock * kBlock; first >= 0; first -= kBlock) {
      const int64_t end = std::min(first + kBlock, size);
      context.pool.run(std::ssize(losses_), [&](int64_t strip) {
        for (int64_t k = end - 1; k >= first; --k) {
          round_channel(k, first, end, strip);
        }
      });
      add_product(context, 1, matrix_view(gptq.upper(0, first), first, end - first, gptq.stride_),
                  matrix_view(errors_.data(), end - first, count_, stride_),
                  {sums_.data(), stride_});
    }
  }

  Tensor codes() const { return transpose(context_.pool, codes_, {1, 0}); }
  double loss() const { return std::accumulate(losses_.begin(), losses_.end(), 0.0); }

 private:
  using Strip = std::array<float, kTrellisOutputs>;

  // Channel k is in the block [first, end), whose later channels are done.
  void round_channel(int64_t k, int64_t first, int64_t end, int64_t strip) {
    const int64_t output = strip * kTrellisOutputs;
    const int64_t count = std::min(kTrellisOutputs, count_ - output);
    const int64_t channel = gptq_.order_[k];
    const Kernels& kernels = context_.kernels;
    const auto combine = [&](Binary function, const float* a, const float* b, float* result) {
      kernels.binary(function, a, 1, b, 1, count, result);
    };
    float* sums = &sums_[k * stride_ + output];
    float* errors = &errors_[(k - first) * stride_ + output];
    if (k + 1 < end) {
      kernels.add_scaled_rows({errors + stride_, stride_}, gptq_.upper(k, k + 1), end - 1 - k,
                              round_up(count, kPanelColumns), sums);
    }
    const float pivot = *gptq_.upper(k, k);
    const float* weights = weights_.data<float>() + channel * count_ + output;
    const int64_t parameters = channel / tile_size_ * count_ + output;
    const float* scales = scales_.data<float>() + parameters;
    Strip targets;
    Strip values{};
    kernels.binary(Binary::kDiv, sums, 1, &pivot, 0, count, targets.data());
    combine(Binary::kAdd, targets.data(), weights, targets.data());
    combine(Binary::kDiv, targets.data(), scales, values.data());
    round_values(values, zero_points_.data<float>() + parameters, count,
                 codes_.data<uint8_t>() + channel * count_ + output);
    combine(Binary::kMul, values.data(), scales, values.data());
    combine(Binary::kSub, weights, values.data(), errors);
    combine(Binary::kSub, targets.data(), values.data(), values.data());
    combine(Binary::kMul, values.data(), values.data(), values.data());
    losses_[strip] += static_cast<double>(kernels.sum(values.data(), count)) * pivot * pivot;
  }

  // Replaces values, in units of their scales, by what their codes stand for.
  void round_values(Strip& values, const float* zero_points, int64_t count, uint8_t* codes) const {
    const Kernels& kernels = context_.kernels;
    if (format_.is_trellis()) {
      const Strip targets = values;
      std::array<uint8_t, kTrellisOutputs> padded;
      kernels.round_to_trellis(
          {targets.data(), count, format_.levels, format_.bits, padded.data(), values.data()});
      std::copy_n(padded.begin(), count, codes);
    } else if (const CodeTable* table = format_.table) {
      for (int64_t i = 0; i < count; ++i) {
        codes[i] = table->nearest(values[i]);
        values[i] = table->values[codes[i]];
      }
    } else {
      Strip ones;
      ones.fill(1);
      const Affine affine{ones.data(), zero_points, true};
      const CodeType type = format_.is_signed() ? CodeType::kInt8 : CodeType::kUInt8;
      kernels.quantize({values.data(), count, affine, has_float_zero_points_,
                        static_cast<float>(format_.lowest), static_cast<float>(format_.highest),
                        type, codes});
      kernels.dequantize(codes, type, count, affine, values.data());
    }
  }

  const Context& context_;
  const Gptq& gptq_;
  const Format& format_;
  bool has_float_zero_points_;
  int64_t tile_size_;
  int64_t count_;
  int64_t stride_;
  // These four have the channels in their own order.
  Tensor weights_;
  Tensor scales_;
  Tensor zero_points_;
  Tensor codes_;
  // What each channel has to make up for.
  std::vector<float> sums_;
  // Of the current block.
  std::vector<float> errors_;
  // Of each strip of outputs.
  std::vector<double> losses_;
};

QTensor Gptq::round(const Context& context, const Tensor& rows, const Quantization& quantization,
                    std::optional<int64_t> first_output) const {
  std::vector<float> sums;
  if (first_output && samples_.input_errors) {
    sums = pull(context, rows, *first_output, padded_stride(rows.shape()[0]));
  }
  return QTensor::of_codes(quantization,
                           Rounding(context, *this, rows, quantization, std::move(sums)).codes());
}

std::vector<float> Gptq::importance() const {
  std::vector<float> all(size_);
  for (int64_t k = 0; k < size_; ++k) {
    all[order_[k]] = *upper(k, k) * *upper(k, k);
  }
  return all;
}

double Gptq::loss(const Context& context, const Tensor& rows,
                  const Quantization& quantization) const {
  return Rounding(context, *this, rows, quantization, {}).loss();
}

}  // namespace samebits
