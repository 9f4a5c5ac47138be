#include "samebits/ops/search_vectors.h"

#include <climits>
#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/base/error.h"
#include "samebits/base/float_mode.h"
#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

constexpr float kSteps = UINT8_MAX;
// Taking 128 from a byte flips this bit.
constexpr uint8_t kTopBit = 0x80;

Tensor finite_rows(const Context& context, const Tensor& x, const char* name) {
  if (x.rank() != 2) {
    throw ValueError(name, " has shape ", x.shape(), "; it must be [vectors, dimensions]");
  }
  Tensor rows = as_float32(context, x, name);
  for (const float value : std::span(rows.data<float>(), rows.count())) {
    if (!std::isfinite(value)) {
      throw ValueError(name, " holds ", value, "; only finite values can be quantized");
    }
  }
  return rows;
}

std::pair<float, float> range_of(const Tensor& rows, int64_t column) {
  float low = rows.data<float>()[column];
  float high = low;
  for (int64_t at = column; at < rows.count(); at += rows.shape()[1]) {
    low = std::min(low, rows.data<float>()[at]);
    high = std::max(high, rows.data<float>()[at]);
  }
  return {low, high};
}

}  // namespace

BucketedVectors bucket_vectors(const Context& context, const Tensor& vectors, const Tensor& ranges,
                               bool is_signed) {
  const StandardFloatMode mode;
  const Tensor values = finite_rows(context, vectors, "a vector");
  const Tensor bounds = finite_rows(context, ranges, "ranges");
  const int64_t size = values.shape()[1];
  if (bounds.shape()[0] < 2 || bounds.shape()[1] != size) {
    throw ValueError("ranges has shape ", bounds.shape(), "; it must hold two or more vectors of ",
                     size);
  }
  BucketedVectors result{Tensor(is_signed ? DType::kInt8 : DType::kUInt8, values.shape()), 0};
  for (int64_t column = 0; column < size; ++column) {
    const auto [low, high] = range_of(bounds, column);
    const float step = (high - low) / kSteps;
    if (std::isinf(step)) {
      throw ValueError("ranges goes from ", low, " to ", high, ", which is too wide for float32");
    }
    for (int64_t at = column; at < values.count(); at += size) {
      const float value = values.data<float>()[at];
      const float code =
          std::clamp(std::floor((value - low) / (step == 0 ? 1 : step)), 0.0F, kSteps);
      result.codes.data<uint8_t>()[at] = static_cast<uint8_t>(code) ^ (is_signed ? kTopBit : 0);
      result.clipped += value < low || value > high ? 1 : 0;
    }
  }
  return result;
}

Tensor binarize_vectors(const Context& context, const Tensor& vectors, bool is_signed) {
  const StandardFloatMode mode;
  const Tensor values = finite_rows(context, vectors, "a vector");
  const int64_t size = values.shape()[1];
  const int64_t bytes = ceil_div(size, CHAR_BIT);
  Tensor codes = Tensor::filled<uint8_t>(is_signed ? DType::kInt8 : DType::kUInt8,
                                         {values.shape()[0], bytes}, is_signed ? kTopBit : 0);
  for (int64_t row = 0; row < values.shape()[0]; ++row) {
    uint8_t* bits = codes.data<uint8_t>() + row * bytes;
    for (int64_t i = 0; i < size; ++i) {
      bits[i / CHAR_BIT] ^=
          values.data<float>()[row * size + i] > 0 ? kTopBit >> (i % CHAR_BIT) : 0;
    }
  }
  return codes;
}

}  // namespace samebits
