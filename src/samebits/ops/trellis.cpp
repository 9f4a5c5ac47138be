#include "samebits/ops/trellis.h"

#include "samebits/base/checked.h"
#include "samebits/formats/trellis.h"
#include "samebits/ops/strided.h"

namespace samebits {

QTensor quantize_to_trellis(const Context& context, const Tensor& matrix,
                            const Quantization& quantization) {
  const Format& format = quantization.format();
  const int64_t rows = matrix.shape()[0];
  const int64_t size = matrix.shape()[1];
  Tensor codes(DType::kUInt8, matrix.shape());
  const int64_t strips = ceil_div(rows, kTrellisOutputs);
  for_each_index(context.pool, strips * size, kTrellisOutputs, [&](int64_t task) {
    const int64_t first = task / size * kTrellisOutputs;
    const int64_t count = std::min(kTrellisOutputs, rows - first);
    const int64_t start = first * size + task % size;
    std::array<float, kTrellisOutputs> targets{};
    std::array<float, kTrellisOutputs> levels;
    std::array<uint8_t, kTrellisOutputs> found;
    for (int64_t i = 0; i < count; ++i) {
      targets[i] = matrix.data<float>()[start + i * size] / quantization.scale_of(first + i);
    }
    context.kernels.round_to_trellis(
        {targets.data(), count, format.levels, format.bits, found.data(), levels.data()});
    for (int64_t i = 0; i < count; ++i) {
      codes.data<uint8_t>()[start + i * size] = found[i];
    }
  });
  return QTensor::of_codes(quantization, codes);
}

Tensor dequantize_trellis(const Context& context, const QTensor& q) {
  const Format& format = q.format();
  const int64_t size = q.shape()[1];
  const Tensor codes = q.codes();
  Tensor output(DType::kFloat32, q.shape());
  for_each_index(context.pool, output.count() > 0 ? q.shape()[0] : 0, size, [&](int64_t row) {
    const float scale = q.scale_of(row);
    for (int64_t at = row * size; at < (row + 1) * size; ++at) {
      const uint8_t* own = codes.data<uint8_t>() + at;
      int sum = 0;
      for (const int tap : kTrellisTaps) {
        const int64_t distance = trellis_distance(tap);
        sum ^= row % kTrellisOutputs >= distance ? own[-distance * size] : 0;
      }
      const int8_t level = format.levels->of_code[*own];
      output.data<float>()[at] = static_cast<float>(level ^ -(sum >> (format.bits - 1))) * scale;
    }
  });
  return output;
}

}  // namespace samebits
