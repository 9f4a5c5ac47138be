#include "samebits/ops/quantize.h"

#include <array>
#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/base/float_mode.h"
#include "samebits/formats/block_parts.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/trellis.h"

namespace samebits {

namespace {

// Work is split at multiples of this, so that no two threads share a byte of packed codes.
constexpr int64_t kChunk = 4096;

void for_each_chunk(const Context& context, int64_t count,
                    FunctionRef<void(int64_t, int64_t)> body) {
  context.pool.for_ranges(ceil_div(count, kChunk), kChunk / 4, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) {
      body(chunk * kChunk, std::min(count, (chunk + 1) * kChunk));
    }
  });
}

CodeType code_type(const Format& format) {
  if (format.bits <= 8) {
    return format.is_signed() ? CodeType::kInt8 : CodeType::kUInt8;
  }
  return format.is_signed() ? CodeType::kInt16 : CodeType::kUInt16;
}

Tensor inverses_of(const Quantization& quantization) {
  const StandardFloatMode mode;
  Tensor inverses(DType::kFloat32, quantization.scale().shape());
  for (int64_t i = 0; i < inverses.count(); ++i) {
    inverses.data<float>()[i] = 1 / quantization.scale_of(i);
  }
  return inverses;
}

Tensor float_zero_points(const Context& context, const Quantization& quantization) {
  return quantization.zero_point() ? cast(context.pool, quantization.zero_point(), DType::kFloat32)
                                   : Tensor::zeros(DType::kFloat32, quantization.scale().shape());
}

int64_t group_of(const GroupRun& run, int64_t i) {
  return run.per_element ? run.group + i : run.group;
}

// float32 cannot hold every int32, so this format adds and subtracts its zero point in 64 bits.
void quantize_int32(const Quantization& quantization, const GroupRun& run, const float* input,
                    const float* inverses, int32_t* codes) {
  const Tensor& zero_point = quantization.zero_point();
  for (int64_t i = 0; i < run.count; ++i) {
    const int64_t group = group_of(run, i);
    const float scaled = std::isnan(input[i]) ? 0 : input[i] * inverses[group];
    const double code =
        quantization.has_float_zero_point()
            ? std::nearbyint(scaled + zero_point.data<float>()[group])
            : static_cast<double>(std::nearbyint(scaled)) + zero_point.data<int32_t>()[group];
    codes[i] = convert<int32_t>(code);
  }
}

void dequantize_int32(const QTensor& q, const GroupRun& run, float* output) {
  const int32_t* codes = q.storage().data<int32_t>() + run.first;
  for (int64_t i = 0; i < run.count; ++i) {
    const int64_t group = group_of(run, i);
    const float centred =
        q.has_float_zero_point()
            ? static_cast<float>(codes[i]) - q.zero_point().data<float>()[group]
            : static_cast<float>(int64_t{codes[i]} - q.zero_point().data<int32_t>()[group]);
    output[i] = centred * q.scale().data<float>()[group];
  }
}

void check_codes(const Tensor& codes, const Format& format) {
  with_type(codes.dtype(), [&]<typename T>(T) {
    if constexpr (std::is_integral_v<T>) {
      const T* end = codes.data<T>() + codes.count();
      const T* bad = std::find_if(codes.data<T>(), end, [&](T code) {
        return std::cmp_less(code, format.lowest) || std::cmp_greater(code, format.highest);
      });
      if (bad != end) {
        throw ValueError("the code at flat index ", bad - codes.data<T>(), " is ", +*bad,
                         ", outside ", format.name, "'s range of ", format.lowest, " to ",
                         format.highest);
      }
    }
  });
}

void check_shape(const char* name, const Tensor& x, const Quantization& quantization) {
  if (x.shape() != quantization.shape()) {
    throw ValueError(name, " has shape ", x.shape(), ", but the parameters are for ",
                     quantization.shape());
  }
}

Tensor storage_for(const Quantization& quantization) {
  return {DType::kUInt8, {quantization.format().bytes_for(quantization.shape().count())}};
}

}  // namespace

Tensor as_float32(const Context& context, const Tensor& x, const char* name) {
  if (!is_floating(x.dtype())) {
    throw TypeError(name, " is ", x.dtype(), "; it must be float16, bfloat16, float32 or float64");
  }
  return cast(context.pool, x, DType::kFloat32);
}

QTensor quantize(const Context& context, const Tensor& x, const Quantization& quantization) {
  check_shape("x", x, quantization);
  const Format& format = quantization.format();
  const Tensor input = as_float32(context, x, "x");
  if (format.is_trellis()) {
    return quantize_to_trellis(context, input, quantization);
  }
  const Tensor inverses = inverses_of(quantization);
  const Tensor zero_points = float_zero_points(context, quantization);
  const int64_t code_size = size_of(format.unpacked);
  Tensor storage = storage_for(quantization);
  for_each_chunk(context, input.count(), [&](int64_t begin, int64_t end) {
    std::array<uint8_t, kChunk> unpacked;
    uint8_t* stored = storage.data<uint8_t>() + format.bytes_for(begin);
    uint8_t* codes = format.is_packed() ? unpacked.data() : stored;
    quantization.grouping().for_each_run(begin, end, [&](const GroupRun& run) {
      const float* from = input.data<float>() + run.first;
      void* to = codes + (run.first - begin) * code_size;
      if (format.unpacked == DType::kInt32) {
        quantize_int32(quantization, run, from, inverses.data<float>(), static_cast<int32_t*>(to));
        return;
      }
      if (format.table != nullptr) {
        // The formats' owners divide, and an inverse would move some values across a tie.
        for (int64_t i = 0; i < run.count; ++i) {
          codes[run.first - begin + i] =
              format.table->nearest(from[i] / quantization.scale_of(group_of(run, i)));
        }
        return;
      }
      const Affine affine{inverses.data<float>() + run.group, zero_points.data<float>() + run.group,
                          run.per_element};
      context.kernels.quantize({from, run.count, affine, quantization.has_float_zero_point(),
                                static_cast<float>(format.lowest),
                                static_cast<float>(format.highest), code_type(format), to});
    });
    if (format.is_packed()) {
      pack_codes(codes, end - begin, format.bits, stored);
    }
  });
  return {quantization, storage};
}

Tensor dequantize(const Context& context, const QTensor& q) {
  const Format& format = q.format();
  if (format.is_plain()) {
    return cast(context.pool, q.codes(), DType::kFloat32);
  }
  if (format.is_trellis()) {
    return dequantize_trellis(context, q);
  }
  if (format.blocks != nullptr) {
    const StandardFloatMode mode;
    return BlockParts(q).values();
  }
  const Tensor scales = q.float_scales();
  const Tensor zero_points = float_zero_points(context, q);
  const int64_t code_size = size_of(format.unpacked);
  Tensor output(DType::kFloat32, q.shape());
  for_each_chunk(context, output.count(), [&](int64_t begin, int64_t end) {
    std::array<uint8_t, kChunk> unpacked;
    const uint8_t* codes = q.storage().data<uint8_t>() + format.bytes_for(begin);
    if (format.is_packed()) {
      unpack_codes(codes, end - begin, format.bits, format.is_signed(), unpacked.data());
      codes = unpacked.data();
    }
    q.grouping().for_each_run(begin, end, [&](const GroupRun& run) {
      float* to = output.data<float>() + run.first;
      if (format.unpacked == DType::kInt32) {
        dequantize_int32(q, run, to);
        return;
      }
      if (format.table != nullptr) {
        for (int64_t i = 0; i < run.count; ++i) {
          to[i] = format.table->values[codes[run.first - begin + i]] *
                  scales.data<float>()[run.group + (run.per_element ? i : 0)];
        }
        return;
      }
      const Affine affine{scales.data<float>() + run.group, zero_points.data<float>() + run.group,
                          run.per_element};
      context.kernels.dequantize(codes + (run.first - begin) * code_size, code_type(format),
                                 run.count, affine, to);
    });
  });
  return output;
}

QTensor from_codes(const Context& context, const Tensor& codes, const Quantization& quantization) {
  check_shape("codes", codes, quantization);
  const Format& format = quantization.format();
  if (!is_integer(codes.dtype())) {
    throw TypeError("codes is ", codes.dtype(), "; it must hold integers");
  }
  if (codes.dtype() != format.unpacked || format.is_packed()) {
    check_codes(codes, format);
  }
  const Tensor narrow = cast(context.pool, codes, format.unpacked);
  return QTensor::of_codes(quantization, format.is_packed() ? narrow : narrow.clone());
}

}  // namespace samebits
