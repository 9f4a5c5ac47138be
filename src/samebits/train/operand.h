// An operand of a training product, as a matrix whose rows run along the contracted axis.
//
// While training, every code takes one byte, so integer codes of any width are held as int8. An
// unsigned format's codes and zero points are moved down together into the signed range, which
// changes no value. So a symmetric range always has the zero point 0. byte_codes.h has the other
// formats.
#pragma once
#include "samebits/base/function_ref.h"
#include "samebits/train/byte_codes.h"
#include "samebits/train/operand_rule.h"

namespace samebits {

// A stretch of every row.
struct Tile {
  int64_t first;
  int64_t count;
};

// There is at least one tile, and the last may be short. A tile size of 0 leaves the row whole.
std::vector<Tile> tiles_of(int64_t depth, int64_t tile_size);

struct Operand {
  // [rows, depth]: plain float32, or codes with a float32 scale and an int8 zero point for each
  // tile of each row. A tile that is not finite has the scale NaN.
  QTensor values;
  // uint8 [rows, depth / 8], lowest bit first: set where an element was outside its range.
  Tensor mask = {};
  // A factor that the scales of a weight in nvfp4 have in common.
  float tensor_scale = 1;
};

// x is float32, and its rows run along its last axis. A trellis starts anew in each matrix of x.
// `codes`, if it is given, is the int8 matrix that they are written to.
Operand quantize_operand(const Context& context, const Tensor& x, const OperandRule& rule,
                         const Tensor& codes = {});

// One matrix of such an operand, with its codes packed. A row that is not finite has the scale NaN.
QTensor trellis_operand(const Context& context, const Tensor& matrix, const Format& format);

// A float32 matrix that is made `strip` rows at a time, so that the rows are still in the cache
// when they are quantized. fill(first, count, to) writes them, on any thread.
struct RowSource {
  int64_t rows;
  int64_t depth;
  int64_t strip;
  FunctionRef<void(int64_t, int64_t, float*)> fill;
};

// Cuts x's columns into consecutive parts of these widths, and makes an operand of each, so that no
// tile spans two groups of a ragged dot. An x that stays in float is not cut. With `noise`,
// rounding is stochastic.
std::vector<Operand> quantize_parts(const Context& context, const Tensor& x,
                                    const OperandRule& rule, std::span<const int64_t> widths,
                                    const std::optional<NoiseKey>& noise = {});
std::vector<Operand> quantize_parts(const Context& context, const RowSource& x,
                                    const OperandRule& rule, std::span<const int64_t> widths,
                                    const std::optional<NoiseKey>& noise = {});

// Zeroes the elements that `mask`, if there is one, marks. The gradient has the operand's elements.
void clip_gradient(const Context& context, const Tensor& mask, Tensor& gradient);

}  // namespace samebits
