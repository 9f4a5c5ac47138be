// Operators for weights of 4 bits, and for scales that each serve a tile of a row.
#include <algorithm>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/formats/format.h"
#include "samebits/nodes/linear.h"
#include "samebits/nodes/operator.h"

namespace samebits {

namespace {

void nibbles_shapes(Inference& node) {
  const Shape shape(*node.node.attributes.find_as<Ints>("shape"));
  if (const Dim bytes = product(node.shape(0)); bytes != ceil_div(shape.count(), 2)) {
    throw ValueError("4-bit codes of shape ", shape, " take ", ceil_div(shape.count(), 2),
                     " bytes, and there are ", bytes);
  }
  node.output().shape = dims_of(shape);
}

DType nibbles_dtype(const Inference& node) {
  node.expect(0, {DType::kInt8, DType::kUInt8});
  return node.input(0).dtype;
}

void run_nibbles(const Call& call) {
  unpack_codes(call.input(0).data<uint8_t>(), call.output().count(), 4,
               call.output().dtype() == DType::kInt8, call.output().data<uint8_t>());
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

}  // namespace

void add_tiled_operators(OperatorTable& table) {
  // Bytes that hold two codes each, as a tensor with a byte for each code.
  table.add("Nibbles", 1, 1, nibbles_dtype, nibbles_shapes, run_nibbles,
            {.attributes = "shape", .fused = true});
  // Quantizes each tile of the last axis by its own range, and dequantizes it again.
  table.add("RoundTiles", 2, 2, round_tiles_dtype, round_tiles_shapes, run_round_tiles,
            {.attributes = "scaling",
             .fused = true,
             .converts_input = true,
             .quantizes_dynamically = true});
}

}  // namespace samebits
