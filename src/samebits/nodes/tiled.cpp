// Operators for codes of fewer than 8 bits, for scales that each serve a tile of a row, and for the
// rotation that goes before them.
#include "samebits/nodes/tiled.h"

#include <algorithm>

#include "samebits/base/memory.h"
#include "samebits/formats/format.h"
#include "samebits/nodes/calibrated_tiles.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/operator.h"
#include "samebits/ops/hadamard.h"
#include "samebits/ops/quantize.h"
#include "samebits/train/operand.h"

namespace samebits {

namespace {

bool has_signed_codes(const Node& unpack) { return unpack.attributes.integer("signed") != 0; }

DType unpack_dtype(const Inference& node) {
  node.expect(0, {DType::kUInt8, DType::kInt8});
  return has_signed_codes(node.node) ? DType::kInt8 : DType::kUInt8;
}

void unpack_shapes(Inference& node) {
  const std::optional<Ints> sizes = node.integers(1);
  const std::optional<Ints> bits = node.integers(2);
  if (!sizes || !bits || bits->size() != 1 || bits->front() >= 8 || !node.input(2).constant) {
    throw ValueError("its shape and its number of bits, under 8, must be constants");
  }
  const Shape shape(*sizes);
  const Format& format = integer_format(bits->front(), has_signed_codes(node.node));
  if (const Dim bytes = product(node.shape(0)); bytes != format.bytes_for(shape.count())) {
    throw ValueError(std::string(format.name), " codes of shape ", shape, " take ",
                     format.bytes_for(shape.count()), " bytes, and there are ", bytes);
  }
  node.output().shape = dims_of(shape);
}

void run_unpack(const Call& call) {
  unpack_codes(call.input(0).data<uint8_t>(), call.output().count(),
               static_cast<int>(call.input(2).integer_at(0)), has_signed_codes(call.node),
               call.output().data<uint8_t>());
}

DType round_tiles_dtype(const Inference& node) {
  node.expect(0, {DType::kFloat32});
  node.expect(1, {DType::kInt64});
  const Tensor& size = node.input(1).constant;
  if (size.count() != 1 || size.integer_at(0) < 1) {
    throw ValueError("its tile size must be one positive constant");
  }
  return DType::kFloat32;
}

void round_tiles_shapes(Inference& node) {
  normalize_axis(-1, node.rank(0));  // throws for a scalar
  shape_of_first(node);
}

void run_round_tiles(const Call& call) {
  const int64_t depth = call.input(0).shape().back();
  const int64_t tile = call.input(1).integer_at(0);
  const Kernels& kernels = call.context.kernels;
  call.context.pool.for_ranges(
      depth == 0 ? 0 : call.output().count() / depth, depth, [&](int64_t begin, int64_t end) {
        auto* codes = reinterpret_cast<uint8_t*>(thread_scratch(depth));
        for (int64_t at = begin * depth; at < end * depth;) {
          const int64_t count = std::min(tile, depth - at % depth);
          const RowQuantization found = kernels.quantize_row(call.input(0).data<float>() + at,
                                                             count, scaling_of(call.node), codes);
          const auto zero_point = static_cast<float>(found.zero_point);
          kernels.dequantize(codes, CodeType::kUInt8, count, {&found.scale, &zero_point, false},
                             call.output().data<float>() + at);
          at += count;
        }
      });
}

DType round_calibrated_tiles_dtype(const Inference& node) {
  rounding_rule(node.node.attributes.text("method", ""), node.input(2).constant, 1);
  return round_tiles_dtype(node);
}

void run_round_calibrated_tiles(const Call& call) {
  const OperandRule rule = rounding_rule(call.node.attributes.text("method", ""), call.input(2),
                                         call.input(1).integer_at(0));
  const Tensor rounded =
      dequantize(call.context, quantize_operand(call.context, call.input(0), rule).values);
  std::copy_n(rounded.data(), rounded.bytes(), call.output().data());
}

DType hadamard_dtype(const Inference& node) {
  for (size_t input = 0; input < 3; ++input) {
    node.expect(input, {DType::kFloat32});
  }
  return DType::kFloat32;
}

void hadamard_shapes(Inference& node) {
  const Dim size = node.shape(0)[normalize_axis(-1, node.rank(0))];
  if (node.rank(1) != 1 || node.rank(2) != 1) {
    throw ValueError("its gain and its signs must be vectors");
  }
  const Dim agreed = unify(unify(size, node.shape(1)[0]), node.shape(2)[0]);
  if (agreed.is_constant() && agreed.value() % kHadamardOrder != 0) {
    throw ValueError("its rows have ", agreed, " elements; that must be a multiple of ",
                     kHadamardOrder);
  }
  shape_of_first(node);
}

void run_hadamard(const Call& call) {
  const auto all_of = [&](size_t index) {
    return std::span(call.input(index).data<float>(), call.input(index).count());
  };
  hadamard(call.context, all_of(0), all_of(1), call.input(2).data<float>(),
           call.node.attributes.integer("transposed") != 0, call.output().data<float>());
}

}  // namespace

ValueId emit_round_tiles(GraphBuilder& graph, ValueId x, int64_t tile_size, RowScaling scaling) {
  return graph.emit("RoundTiles", {x, graph.integers({tile_size})},
                    {{"scaling", static_cast<int64_t>(scaling)}});
}

ValueId emit_quantized_samples(GraphBuilder& graph, ValueId x, RowScaling scaling) {
  const Node quantize{"QuantizeSamples", "", {x}, {}, {{"scaling", static_cast<int64_t>(scaling)}}};
  return graph.emit("DequantizeLinear", graph.emit(quantize, 3), {{"axis", int64_t{0}}});
}

ValueId emit_unpack(GraphBuilder& graph, ValueId bytes, const Format& format, const Shape& shape) {
  return graph.emit(
      "Unpack",
      {bytes, graph.integers({shape.begin(), shape.end()}), graph.integers({format.bits})},
      {{"signed", int64_t{format.is_signed() ? 1 : 0}}});
}

const Format& unpacked_format(const GraphBuilder& graph, const Node& unpack) {
  return integer_format(graph[unpack.input(2)].constant.integer_at(0), has_signed_codes(unpack));
}

void add_tiled_operators(OperatorTable& table) {
  table.add("Unpack", 3, 3, unpack_dtype, unpack_shapes, run_unpack,
            {.attributes = "signed", .fused = true});
  table.add("Hadamard", 3, 3, hadamard_dtype, hadamard_shapes, run_hadamard,
            {.attributes = "transposed", .fused = true, .per_token = PerToken::kNorm});
  // Quantizes each tile of the last axis by its own range, and dequantizes it again.
  table.add("RoundTiles", 2, 2, round_tiles_dtype, round_tiles_shapes, run_round_tiles,
            {.attributes = "scaling",
             .fused = true,
             .converts_input = true,
             .quantizes_dynamically = true});
  table.add("RoundCalibratedTiles", 3, 3, round_calibrated_tiles_dtype, round_tiles_shapes,
            run_round_calibrated_tiles,
            {.attributes = "method",
             .fused = true,
             .converts_input = true,
             .quantizes_dynamically = true});
}

}  // namespace samebits
