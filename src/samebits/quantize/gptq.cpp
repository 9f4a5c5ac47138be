#include "samebits/quantize/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/matmul/packed_weight.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

constexpr int64_t kBlock = 32;
// Each column's energy is raised by this share, and by more where samples are few: that keeps the
// matrix positive definite, and chance correlations from being believed.
constexpr float kLeastDamping = 0.01F;
constexpr float kDampingPerColumn = 0.1F;
constexpr float kSmallestEnergy = 1e-20F;

// output[rows][kBlock] = input x matrix, which has at most kBlock columns.
void multiply(const Context& context, StridedRows input, int64_t rows,
              const WeightView<float>& matrix, float* output) {
  const PackedWeight packed(context, matrix);
  context.pool.run(ceil_div(rows, kBlockRows), [&](int64_t block) {
    const int64_t row = block * kBlockRows;
    packed.multiply({input.data + row * input.stride, input.stride},
                    std::min(kBlockRows, rows - row), 0, matrix.columns,
                    {.output = output + row * kBlock, .output_stride = kBlock});
  });
}

}  // namespace

Gptq::Gptq(const Context& context, const Tensor& inputs)
    : size_(inputs.shape()[1]),
      order_(size_),
      factor_(Tensor::zeros(DType::kFloat32, {size_, size_})) {
  const int64_t samples = inputs.shape()[0];
  const WeightView<float> view{inputs.data<float>(), samples, size_, size_, 1};
  std::vector<double> energies(size_);
  for (int64_t sample = 0; sample < samples; ++sample) {
    for (int64_t column = 0; column < size_; ++column) {
      energies[column] += static_cast<double>(view.at(sample, column)) * view.at(sample, column);
    }
  }
  std::iota(order_.begin(), order_.end(), 0);
  std::stable_sort(order_.begin(), order_.end(),
                   [&](int64_t a, int64_t b) { return energies[a] < energies[b]; });
  // Only ratios matter, and at this scale no sum can overflow.
  const auto unit =
      static_cast<float>(1 / std::sqrt(std::max<double>(energies[order_.back()], kSmallestEnergy)));
  Tensor series(DType::kFloat32, {size_, samples});
  for (int64_t first = 0; first < samples; first += kBlock) {
    for (int64_t k = 0; k < size_; ++k) {
      for (int64_t sample = first; sample < std::min(first + kBlock, samples); ++sample) {
        series.data<float>()[k * samples + sample] = view.at(sample, order_[k]) * unit;
      }
    }
  }
  const float damping = kLeastDamping + kDampingPerColumn * static_cast<float>(size_) /
                                            static_cast<float>(std::max<int64_t>(samples, 1));
  for (int64_t first = 0; first < size_; first += kBlock) {
    factor_block(context, series, first, damping);
  }
  // Divides each column of Cholesky's factor by its diagonal element, from the bottom row up, so
  // that the diagonal element changes last.
  auto* factor = factor_.data<float>();
  for (int64_t j = size_ - 1; j >= 0; --j) {
    for (int64_t k = 0; k <= j; ++k) {
      factor[j * size_ + k] /= factor[k * size_ + k];
    }
  }
}

void Gptq::factor_block(const Context& context, const Tensor& series, int64_t first,
                        float damping) {
  const int64_t samples = series.shape()[1];
  const int64_t width = std::min(kBlock, size_ - first);
  const int64_t rows = size_ - first;
  const float* rest = series.data<float>() + first * samples;
  float* done = factor_.data<float>() + first * size_;
  std::vector<float> moments(rows * kBlock);
  std::vector<float> explained(rows * kBlock);
  multiply(context, {rest, samples}, rows, {rest, samples, width, 1, samples}, moments.data());
  multiply(context, {done, size_}, rows, {done, first, width, 1, size_}, explained.data());
  for (int64_t row = 0; row < rows; ++row) {
    float* own = done + row * size_ + first;
    for (int64_t k = 0; k <= std::min(row, width - 1); ++k) {
      const float* other = done + k * size_ + first;
      const float moment = moments[row * kBlock + k];
      const float left =
          moment - explained[row * kBlock + k] - std::inner_product(own, own + k, other, 0.0F);
      own[k] = k < row ? left / other[k]
                       : std::sqrt(std::max(left, 0.0F) + damping * moment + kSmallestEnergy);
    }
  }
}

QTensor Gptq::round(const Context& context, const Tensor& rows,
                    const Quantization& quantization) const {
  const int64_t count = rows.shape()[0];
  const int64_t tile_size = quantization.granularity().tile_size.value_or(size_);
  const Tensor scales = cast(context.pool, quantization.scale(), DType::kFloat32);
  const Tensor zero_points = cast(context.pool, quantization.zero_point(), DType::kFloat32);
  const auto lowest = static_cast<float>(quantization.format().lowest);
  const auto highest = static_cast<float>(quantization.format().highest);
  Tensor codes(quantization.format().unpacked, rows.shape());
  // Holds each weight until it is rounded, and then its error.
  std::vector<float> errors(rows.count());
  for (int64_t row = 0; row < count; ++row) {
    std::transform(order_.begin(), order_.end(), &errors[row * size_],
                   [&](int64_t column) { return rows.data<float>()[row * size_ + column]; });
  }
  // What each weight of the current block should make up for.
  std::vector<float> targets(count * kBlock);
  const auto round_block = [&](int64_t row, int64_t first) {
    float* target = &targets[row * kBlock];
    for (int64_t k = std::min(kBlock, size_ - first) - 1; k >= 0; --k) {
      const int64_t column = order_[first + k];
      const int64_t group = row * scales.shape()[1] + column / tile_size;
      const float scale = scales.data<float>()[group];
      const float zero_point = zero_points.data<float>()[group];
      float& weight = errors[row * size_ + first + k];
      const float nearest = std::nearbyint((weight + target[k]) * (1 / scale)) + zero_point;
      const float code = std::min(highest, std::max(lowest, nearest));
      codes.data<uint8_t>()[row * size_ + column] = static_cast<uint8_t>(static_cast<int>(code));
      const float error = weight -= (code - zero_point) * scale;
      const float* shares = factor_.data<float>() + (first + k) * size_ + first;
      for (int64_t i = 0; i < k; ++i) {
        target[i] += error * shares[i];
      }
    }
  };
  for (int64_t first = (size_ - 1) / kBlock * kBlock; first >= 0; first -= kBlock) {
    if (const int64_t end = first + kBlock; end < size_) {
      multiply(context, {&errors[end], size_}, count,
               {factor_.data<float>() + end * size_ + first, size_ - end, kBlock, size_, 1},
               targets.data());
    }
    for_each_index(context.pool, count, kBlock * kBlock,
                   [&](int64_t row) { round_block(row, first); });
  }
  return from_codes(context, codes, quantization);
}

}  // namespace samebits
