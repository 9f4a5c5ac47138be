// Operators between floats and codes. ONNX's own divide by the scale, as their spec says.
#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/nodes/codes.h"
#include "samebits/nodes/onnx_dtype.h"
#include "samebits/nodes/rules.h"
#include "samebits/ops/cast.h"

namespace samebits {

namespace {

constexpr int64_t kChunk = 2048;

int64_t block_size_of(const Node& node) { return node.attributes.integer("block_size", 0); }

CodeType code_type(DType dtype) {
  if (dtype == DType::kInt8 || dtype == DType::kUInt8) {
    return dtype == DType::kInt8 ? CodeType::kInt8 : CodeType::kUInt8;
  }
  if (dtype == DType::kInt16 || dtype == DType::kUInt16) {
    return dtype == DType::kInt16 ? CodeType::kInt16 : CodeType::kUInt16;
  }
  return CodeType::kInt32;
}

DType quantize_dtype(const Inference& node) {
  node.expect(0, {DType::kFloat32});
  node.expect(1, {DType::kFloat32});
  const int64_t asked = node.node.attributes.integer("output_dtype", 0);
  const DType fallback = node.has(2) ? node.input(2).dtype : DType::kUInt8;
  const DType dtype = asked != 0 ? dtype_from_onnx(asked) : fallback;
  if (code_type(dtype) == CodeType::kInt32) {
    throw TypeError("its output would be ", dtype, ", and must be int8, uint8, int16 or uint16");
  }
  node.expect(2, {dtype});
  return dtype;
}

DType dequantize_dtype(const Inference& node) {
  node.expect(0, {DType::kInt8, DType::kUInt8, DType::kInt16, DType::kUInt16, DType::kInt32});
  node.expect(1, {DType::kFloat32});
  node.expect(2, {node.input(0).dtype});
  if (const int64_t asked = node.node.attributes.integer("output_dtype", 0);
      asked != 0 && dtype_from_onnx(asked) != DType::kFloat32) {
    throw TypeError("its output would be ", dtype_from_onnx(asked), ", and must be float32");
  }
  return DType::kFloat32;
}

void affine_shapes(Inference& node) {
  shape_of_first(node);
  Dims wanted{1};
  if (concrete(node.shape(1)) && product(node.shape(1)) != 1) {
    const int axis = axis_of(node.node, node.rank(0), 1);
    const Dim& length = node.shape(0)[axis];
    wanted = {length};
    if (const int64_t block = block_size_of(node.node); block > 0) {
      wanted = node.shape(0);
      wanted[axis] = length.is_constant() ? Dim(ceil_div(length.value(), block)) : Dim::unknown();
    }
    check_one_or_all(node, 1, wanted);
  }
  if (concrete(node.shape(1))) {
    check_one_or_all(node, 2, wanted);
  }
}

// A blocked parameter, repeated until it has an element for each of x's.
Tensor unblocked(const Tensor& blocks, const Shape& shape, int axis, int64_t block) {
  Tensor full(DType::kFloat32, shape);
  const int64_t inner = shape.count(axis + 1, shape.rank());
  for (int64_t line = 0; line * inner < full.count(); ++line) {
    const int64_t source = line / shape[axis] * blocks.shape()[axis] + line % shape[axis] / block;
    std::copy_n(blocks.data<float>() + source * inner, inner, full.data<float>() + line * inner);
  }
  return full;
}

// Calls body(first, count, parameters) for runs that cover the first input.
void for_each_affine_run(const Call& call,
                         FunctionRef<void(int64_t, int64_t, const Affine&)> body) {
  ThreadPool& pool = call.context.pool;
  const Shape& shape = call.input(0).shape();
  const Tensor& given = call.input(2);
  Tensor scale = call.input(1);
  const float only_zero = given.count() == 1 ? static_cast<float>(given.integer_at(0)) : 0;
  if (scale.count() == 1) {
    pool.for_ranges(shape.count(), 1, [&](int64_t begin, int64_t end) {
      body(begin, end - begin, {scale.data<float>(), &only_zero, false});
    });
    return;
  }
  Tensor zero = given.count() > 1 ? cast(pool, given, DType::kFloat32)
                                  : Tensor::filled(DType::kFloat32, scale.shape(), only_zero);
  const int axis = axis_of(call.node, shape.rank(), 1);
  Shape strides = Shape::filled(shape.rank(), 0);
  strides[axis] = 1;
  if (const int64_t block = block_size_of(call.node); block > 0) {
    scale = unblocked(scale, shape, axis, block);
    zero = unblocked(zero, shape, axis, block);
    strides = shape.strides();
  }
  for_each_strided_run(pool, shape, {strides}, [&](const StridedRun& run) {
    body(run.first, run.count,
         {scale.data<float>() + run.offset[0], zero.data<float>() + run.offset[0],
          run.step[0] != 0});
  });
}

void quantize_by_dividing(const Kernels& kernels, const float* x, int64_t count,
                          const Affine& affine, DType dtype, std::byte* codes) {
  static const std::vector<float> ones(kChunk, 1);
  const Format& type = format_of(dtype);
  const int64_t step = affine.per_element ? 1 : 0;
  std::array<float, kChunk> quotients;
  for (int64_t at = 0; at < count; at += kChunk) {
    const int64_t size = std::min(kChunk, count - at);
    kernels.binary(Binary::kDiv, x + at, 1, affine.scale + at * step, step, size, quotients.data());
    kernels.quantize({quotients.data(),
                      size,
                      {ones.data(), affine.zero_point + at * step, affine.per_element},
                      false,
                      static_cast<float>(type.lowest),
                      static_cast<float>(type.highest),
                      code_type(dtype),
                      codes + at * size_of(dtype)});
  }
}

void run_quantize(const Call& call) {
  const DType dtype = call.output().dtype();
  for_each_affine_run(call, [&](int64_t first, int64_t count, const Affine& affine) {
    quantize_by_dividing(call.context.kernels, call.input(0).data<float>() + first, count, affine,
                         dtype, call.output().data() + first * size_of(dtype));
  });
}

void run_dequantize(const Call& call) {
  const Tensor& codes = call.input(0);
  for_each_affine_run(call, [&](int64_t first, int64_t count, const Affine& affine) {
    call.context.kernels.dequantize(codes.data() + first * size_of(codes.dtype()),
                                    code_type(codes.dtype()), count, affine,
                                    call.output().data<float>() + first);
  });
}

constexpr auto dynamic_dtype = gives<DType::kUInt8, one_of<DType::kFloat32>>;

void dynamic_shapes(Inference& node) {
  const bool by_sample = node.node.op == "QuantizeSamples";
  if (by_sample && node.rank(0) == 0) {
    throw ValueError("its input is a scalar, and has no samples");
  }
  for (ValueInfo& output : node.outputs) {
    output.shape = slice(node.shape(0), 0, by_sample ? 1 : 0);
  }
  shape_of_first(node);
}

void write_parameters(const Call& call, int64_t index, const RowQuantization& parameters) {
  if (call.outputs.size() > 1) {
    call.outputs[1]->data<float>()[index] = parameters.scale;
  }
  if (call.outputs.size() > 2) {
    call.outputs[2]->data<uint8_t>()[index] = static_cast<uint8_t>(parameters.zero_point);
  }
}

void run_dynamic(const Call& call) {
  const auto* x = call.input(0).data<float>();
  const int64_t count = call.input(0).count();
  float low = 0;
  float high = 0;
  call.context.kernels.widen_range(x, count, false, &low, &high);
  const float exact = (high - low) / UINT8_MAX;
  const float scale = exact < kSmallestScale ? 1 : exact;
  const auto zero_point = convert<uint8_t>(std::nearbyint(-low / scale));
  const float zero = zero_point;
  call.context.pool.for_ranges(count, 1, [&](int64_t begin, int64_t end) {
    quantize_by_dividing(call.context.kernels, x + begin, end - begin, {&scale, &zero, false},
                         DType::kUInt8, call.output().data() + begin);
  });
  write_parameters(call, 0, {scale, zero_point});
}

void run_samples(const Call& call) {
  const Tensor& x = call.input(0);
  const int64_t size = x.shape().count(1, x.rank());
  const auto scaling = static_cast<RowScaling>(call.node.attributes.integer("scaling"));
  for_each_index(call.context.pool, x.shape()[0], size, [&](int64_t sample) {
    write_parameters(
        call, sample,
        call.context.kernels.quantize_row(x.data<float>() + sample * size, size, scaling,
                                          call.output().data<uint8_t>() + sample * size));
  });
}

}  // namespace

void add_quantization_operators(OperatorTable& table) {
  const std::vector<DType> parameters{DType::kFloat32, DType::kUInt8};
  const OperatorProperties affine{
      .attributes = "axis block_size output_dtype", .is_quantized = true, .converts_input = true};
  table.add("QuantizeLinear", 2, 3, quantize_dtype, affine_shapes, run_quantize, affine);
  table.add("DequantizeLinear", 2, 3, dequantize_dtype, affine_shapes, run_dequantize, affine);
  table.add("DynamicQuantizeLinear", 1, 1, dynamic_dtype, dynamic_shapes, run_dynamic,
            {.max_outputs = 3, .further_dtypes = parameters, .is_quantized = true});
  // Quantizes each index of the first axis by its own range, as a dynamic linear layer does a row.
  table.add("QuantizeSamples", 1, 1, dynamic_dtype, dynamic_shapes, run_samples,
            {.attributes = "scaling",
             .max_outputs = 3,
             .further_dtypes = parameters,
             .fused = true,
             .converts_input = true,
             .quantizes_dynamically = true});
}

}  // namespace samebits
