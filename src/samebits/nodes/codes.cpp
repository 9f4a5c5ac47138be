// Operators from codes to codes or to exact sums.
#include "samebits/nodes/codes.h"

#include "samebits/nodes/linear.h"
#include "samebits/nodes/rules.h"
#include "samebits/ops/cast.h"
#include "samebits/ops/conv/convolution.h"
#include "samebits/ops/matmul/matmul.h"

namespace samebits {

namespace {

DType uint8_dtype(const Inference& /*node*/) { return DType::kUInt8; }

DType flipped_dtype(const Inference& node) {
  return node.input(0).dtype == DType::kInt8 ? DType::kUInt8 : DType::kInt8;
}

void run_flip(const Call& call) {
  flip_signs(call.input(0).data<uint8_t>(), call.output().count(), call.output().data<uint8_t>());
}

void run_lookup(const Call& call) {
  const auto* table = call.input(1).data<uint8_t>();
  const auto* codes = call.input(0).data<uint8_t>();
  auto* output = call.output().data<uint8_t>();
  call.context.pool.for_ranges(call.output().count(), 1, [=](int64_t begin, int64_t end) {
    std::transform(codes + begin, codes + end, output + begin,
                   [=](uint8_t code) { return table[code]; });
  });
}

// Makes codes of sums or floats, whose values are the attribute `unit` times what is stored.
void run_requantize(const Call& call) {
  const CodeGrid grid = grid_of(call.node, "output_grid");
  const float multiplier = grid.multiplier(call.node.attributes.real("unit", 1));
  const Tensor floats = cast(call.context.pool, call.input(0), DType::kFloat32);
  call.context.pool.for_ranges(floats.count(), 1, [&](int64_t begin, int64_t end) {
    requantize(call.context.kernels, floats.data<float>() + begin, end - begin, multiplier,
               grid.range(), call.output().data<uint8_t>() + begin);
  });
}

void run_pairs(const Call& call) {
  const bool is_product = call.node.op == "QuantizedMul";
  const CodeGrid a = grid_of(call.node, "a_grid");
  const CodeGrid b = grid_of(call.node, "b_grid");
  const CodeGrid result = grid_of(call.node, "output_grid");
  const float a_multiplier = result.multiplier(is_product ? a.scale * b.scale : a.scale);
  const float b_multiplier = result.multiplier(b.scale);
  for_each_broadcast_run(call, [&](const StridedRun& run) {
    const uint8_t* left = call.input(0).data<uint8_t>() + run.offset[0];
    const uint8_t* right = call.input(1).data<uint8_t>() + run.offset[1];
    call.context.kernels.combine_codes({is_product,
                                        {left, run.step[0], a.range().zero_point, a_multiplier},
                                        {right, run.step[1], b.range().zero_point, b_multiplier},
                                        run.count,
                                        result.range(),
                                        call.output().data<uint8_t>() + run.first});
  });
}

// A zero point is one number, a list for the rows or the columns, or such a list for each matrix.
void matmul_integer_shapes(Inference& node) {
  matmul_shapes(node);
  for (const size_t operand : {0, 1}) {
    const int rank = node.rank(operand);
    if (node.has(operand + 2) && node.rank(operand + 2) > 1 && rank > 1) {
      Dims wanted = node.shape(operand);
      wanted[rank - 1 - operand] = 1;
      check_one_or_all(node, operand + 2, wanted);
    } else {
      check_one_or(node, operand + 2, rank > 1 ? node.shape(operand)[rank - 2 + operand] : 1);
    }
  }
}

// The `count` zero points of one matrix, or its only one.
Tensor zero_points_of(const Tensor& all, DType dtype, int64_t matrix, int64_t count) {
  if (!all || all.count() == 1) {
    return all ? all : Tensor::zeros(dtype, {});
  }
  return {dtype, {count}, all.data() + matrix * count % all.count()};
}

void run_matmul_integer(const Call& call) {
  const Tensor& a = call.input(0);
  const Tensor& b = call.input(1);
  const Tensor codes = unsigned_codes(a);
  const int64_t rows = a.rank() > 1 ? a.shape()[a.rank() - 2] : 1;
  const int64_t depth = a.shape().back();
  if (call.node.attributes.contains("must_fit") && largest_sum(depth, true) > INT32_MAX) {
    throw ValueError("it sums ", depth, " products of codes; int32 holds at most ",
                     INT32_MAX / largest_sum(1, true));
  }
  const int64_t columns = b.rank() > 1 ? b.shape().back() : 1;
  const Shape batch = call.output().shape().slice(0, std::max({a.rank(), b.rank(), 2}) - 2);
  call.context.pool.run(batch.count(), [&](int64_t index) {
    const int64_t left = matrix_of(a, batch, index);
    const int64_t right = matrix_of(b, batch, index);
    const Tensor matrix(b.dtype(), {depth, columns}, b.data() + right * depth * columns);
    const Tensor filters = filters_of(call.context.pool, matrix, 1, true);
    const Quantization quantization =
        filter_quantization(filters, {}, zero_points_of(call.input(3), b.dtype(), right, columns));
    const Tensor zero_points = unsigned_codes(zero_points_of(call.input(2), a.dtype(), left, rows));
    std::vector<RowQuantization> parameters;
    for (const uint8_t zero_point : std::span(zero_points.data<uint8_t>(), zero_points.count())) {
      parameters.push_back({1, zero_point});
    }
    Convolution(call.context, filters, quantization, 1, Images::kCodes)
        .run(call.context.pool, Window{rows},
             {codes.data<uint8_t>() + left * rows * depth, parameters},
             {call.output().data<int32_t>() + index * rows * columns, columns});
  });
}

}  // namespace

Attribute as_attribute(const CodeGrid& grid) {
  const CodeRange range = grid.range();
  return std::vector{grid.scale, range.zero_point, range.lowest, range.highest};
}

CodeGrid grid_of(const Node& node, std::string_view attribute) {
  const std::vector<float>& numbers = *node.attributes.find_as<std::vector<float>>(attribute);
  return {numbers[0], static_cast<int32_t>(numbers[1]), static_cast<int32_t>(numbers[2]),
          static_cast<int32_t>(numbers[3])};
}

ValueId zero_point_of(GraphBuilder& graph, const CodeGrid& grid, std::string name) {
  return graph.constant(Tensor::filled(DType::kUInt8, {}, static_cast<uint8_t>(grid.zero_point)),
                        std::move(name));
}

DType integer_product_dtype(const Inference& node) {
  for (const size_t operand : {0, 1}) {
    node.expect(operand, {DType::kUInt8, DType::kInt8});
    node.expect(operand + 2, {node.input(operand).dtype});
  }
  return DType::kInt32;
}

void check_one_or(const Inference& node, size_t index, const Dim& count) {
  check_one_or_all(node, index, {count});
}

void check_one_or_all(const Inference& node, size_t index, const Dims& shape) {
  if (node.has(index) && concrete(node.shape(index)) && concrete(shape) &&
      product(node.shape(index)) != 1 && node.shape(index) != shape) {
    throw ValueError("its input ", index, " has shape ", node.shape(index),
                     "; it must be one number", product(shape) == 1 ? "" : concat(", or ", shape));
  }
}

void add_code_operators(OperatorTable& table) {
  table.add("MatMulInteger", 2, 4, integer_product_dtype, matmul_integer_shapes, run_matmul_integer,
            {.is_quantized = true});
  // Between int8 and uint8, moving every code by 128.
  table.add("FlipSigns", 1, 1, flipped_dtype, shape_of_first, run_flip, {.fused = true});
  // Replaces each code by its entry in the table that is the second input.
  table.add("Lookup", 2, 2, uint8_dtype, shape_of_first, run_lookup, {.fused = true});
  table.add("Requantize", 1, 1, uint8_dtype, shape_of_first, run_requantize, {.fused = true});
  table.add("QuantizedAdd", 2, 2, uint8_dtype, broadcast_shapes, run_pairs,
            {.fused = true, .per_token = PerToken::kCodes});
  table.add("QuantizedMul", 2, 2, uint8_dtype, broadcast_shapes, run_pairs,
            {.fused = true, .per_token = PerToken::kCodes});
}

}  // namespace samebits
