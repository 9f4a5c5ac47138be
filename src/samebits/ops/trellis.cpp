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

Tensor trellis_levels(const Context& context, const QTensor& q) {
  const Format& format = q.format();
  const int64_t size = q.shape()[1];
  const Tensor codes = q.codes();
  Tensor levels(DType::kInt8, q.shape());
  for_each_index(context.pool, levels.count() > 0 ? q.shape()[0] : 0, size, [&](int64_t row) {
    const uint8_t* own = codes.data<uint8_t>() + row * size;
    auto* sums = levels.data<uint8_t>() + row * size;
    std::fill_n(sums, size, 0);
    for (const int tap : kTrellisTaps) {
      if (const int64_t distance = trellis_distance(tap); row % kTrellisOutputs >= distance) {
        std::transform(sums, sums + size, own - distance * size, sums, std::bit_xor<>());
      }
    }
    std::transform(sums, sums + size, own, sums,
                   [of_code = format.levels->of_code, top = format.bits - 1](
                       uint8_t sum, uint8_t code) { return of_code[code] ^ -(sum >> top); });
  });
  return levels;
}

Tensor dequantize_trellis(const Context& context, const QTensor& q) {
  const int64_t size = q.shape()[1];
  const Tensor levels = trellis_levels(context, q);
  Tensor output(DType::kFloat32, q.shape());
  for_each_index(context.pool, output.count() > 0 ? q.shape()[0] : 0, size, [&](int64_t row) {
    const int8_t* own = levels.data<int8_t>() + row * size;
    std::transform(
        own, own + size, output.data<float>() + row * size,
        [scale = q.scale_of(row)](int8_t level) { return static_cast<float>(level) * scale; });
  });
  return output;
}

}  // namespace samebits
