// An operand of a training product, as a matrix whose rows run along the contracted axis.
#pragma once
#include "samebits/base/function_ref.h"
#include "samebits/train/recipe.h"

namespace samebits {

// A stretch of every row that has parameters of its own.
struct Tile {
  int64_t first;
  int64_t count;
  // Its place within its group. Without channel-wise scales, tiles of one number share a range.
  int64_t number;
};

// Cuts consecutive groups of these sizes into tiles; a group has at least one, and its last may be
// short. A tile size of 0 leaves the groups whole.
std::vector<Tile> tiles_of(std::span<const int64_t> group_sizes, int64_t tile_size);
inline std::vector<Tile> tiles_of(int64_t depth, int64_t tile_size) {
  return tiles_of({&depth, 1}, tile_size);
}

struct Operand {
  int64_t rows() const { return values.shape()[0]; }
  int64_t depth() const { return values.shape()[1]; }
  bool is_integer() const { return format != nullptr && format->is_integer(); }

  // [rows, depth]: int8 codes, or float32 if there is no format.
  Tensor values;
  const CodeFormat* format = nullptr;
  // float32 and int8, [rows, tiles]. A tile that is not finite has the scale NaN. No scale means 1.
  Tensor scale = {};
  Tensor zero_point = {};
  // uint8 [rows, depth / 8], lowest bit first: set where an element was outside its range.
  Tensor mask = {};
};

// x is float32 [rows, depth]. With `noise`, rounding is stochastic.
Operand quantize_operand(const Context& context, const Tensor& x, const Recipe& recipe,
                         std::span<const Tile> tiles, const std::optional<NoiseKey>& noise = {});

// A float32 matrix that is made `strip` rows at a time, so that they are still in the cache when
// they are quantized. fill(first, count, to) writes them, on any thread.
struct RowSource {
  int64_t rows;
  int64_t depth;
  int64_t strip;
  FunctionRef<void(int64_t, int64_t, float*)> fill;
};

Operand quantize_operand(const Context& context, const RowSource& x, const Recipe& recipe,
                         std::span<const Tile> tiles, const std::optional<NoiseKey>& noise = {});

// An operand in float stays as it is.
Operand dequantize_operand(const Context& context, const Operand& operand,
                           std::span<const Tile> tiles);

// Zeroes the elements that `mask`, if there is one, marks. The gradient has the operand's elements.
void clip_gradient(const Context& context, const Tensor& mask, Tensor& gradient);

}  // namespace samebits
