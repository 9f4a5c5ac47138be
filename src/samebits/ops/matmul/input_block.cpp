#include "samebits/ops/matmul/input_block.h"

#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"

namespace samebits {

namespace {

// One row as (x - shift) * gain, followed by zeros up to a whole group.
const float* smoothed_row(const PackedWeight& weight, const LinearRows& input, int64_t row) {
  const int64_t depth = weight.depth();
  const int64_t padded = round_up(depth, kGroupDepth);
  thread_local ReusedBuffer buffer;
  auto* smoothed = reinterpret_cast<float*>(buffer.reserve(bytes_of(DType::kFloat32, {padded})));
  const float* x = input.x + row * depth;
  if (padded > depth) {
    std::fill(std::copy_n(x, depth, smoothed), smoothed + padded, 0.0F);
    x = smoothed;
  }
  for (const auto& [function, vector] :
       {std::pair(Binary::kSub, input.shift), std::pair(Binary::kMul, input.gain)}) {
    if (vector != nullptr) {
      weight.kernels().binary(function, x, 1, vector, 1, depth, smoothed);
      x = smoothed;
    }
  }
  return x;
}

}  // namespace

QuantizedRows::QuantizedRows(const QTensor& x, const PackedWeight& weight)
    : x(x), rows(x.shape().count(0, x.shape().rank() - 1)) {
  if (!weight.input()) {
    throw TypeError(
        "x is a QTensor and the weight is float, or of a format that is multiplied in floats; "
        "quantize the weight to integers, or pass x.dequantize()");
  }
  if (!x.format().is_integer() || x.format().bits > 8 || x.has_float_zero_point()) {
    throw TypeError("x is ", x.format().name,
                    "; a layer takes integer codes of 8 bits or fewer, with integer zero points");
  }
  const auto [axis, tile_size] = x.granularity();
  if (x.shape().back() != weight.depth() || (axis && (*axis != 0 || x.shape().rank() != 2)) ||
      std::min(tile_size.value_or(INT64_MAX), weight.depth()) != weight.tile_size()) {
    throw ValueError("x has shape ", x.shape(), " and scales of shape ", x.scale().shape(),
                     "; the layer takes rows of ", weight.depth(), " with a scale for each ",
                     weight.tile_size());
  }
  codes = unsigned_codes(x.codes());
}

RowQuantization QuantizedRows::parameters(int64_t row, int64_t tile) const {
  const Grouping& grouping = x.grouping();
  if (grouping.groups() == 0) {
    return {1, kCodeOffset};
  }
  const int64_t group =
      grouping.channels() > 1 ? row * x.scale().shape().count(1, x.scale().rank()) + tile : tile;
  return {x.scale_of(group), static_cast<int32_t>(x.zero_point_of(group)) +
                                 (x.format().is_signed() ? kCodeOffset : 0)};
}

InputBlock::InputBlock(const PackedWeight& weight, const LinearRows& input, const ProductPart& part)
    : rows_(part.rows) {
  const int64_t depth = weight.depth();
  const std::optional<InputTiles>& tiling = weight.input();
  if (!tiling) {
    floats_ = {input.x + part.row * depth, depth};
    return;
  }
  if (weight.takes_groups()) {
    make_groups(weight);
    const int64_t count = ceil_div(depth, kGroupDepth);
    for (int64_t row = 0; row < rows_; ++row) {
      weight.kernels().quantize_groups(smoothed_row(weight, input, part.row + row), count,
                                       groups_.codes + row * count * kGroupDepth,
                                       groups_.parameters + row * count);
    }
    return;
  }
  make_tiles(weight);
  int64_t k = 0;
  for (CodeBlock& tile : tiles_) {
    const auto from_k = [k](const float* vector) {
      return vector != nullptr ? vector + k : vector;
    };
    weight.kernels().quantize_rows({input.x + part.row * depth + k, depth, rows_, tile.depth(),
                                    from_k(input.shift), from_k(input.gain), tiling->scaling,
                                    tile.row(0), tile.stride(), &tile.parameters(0)});
    tile.seal();
    k += tile.depth();
  }
}

InputBlock::InputBlock(const PackedWeight& weight, const QuantizedRows& input,
                       const ProductPart& part)
    : rows_(part.rows), starts_from_plus_zero_(weight.tile_size() < weight.depth()) {
  const int64_t depth = weight.depth();
  const uint8_t* codes = input.codes.data<uint8_t>() + part.row * depth;
  if (weight.takes_groups() && input.x.format().is_signed() && !input.x.has_nonzero_zero_point()) {
    make_groups(weight);
    const int64_t count = ceil_div(depth, kGroupDepth);
    for (int64_t row = 0; row < rows_; ++row) {
      int8_t* own = groups_.codes + row * count * kGroupDepth;
      flip_signs(codes + row * depth, depth, reinterpret_cast<uint8_t*>(own));
      std::fill(own + depth, own + count * kGroupDepth, 0);
      for (int64_t group = 0; group < count; ++group, own += kGroupDepth) {
        const int32_t negated = -std::accumulate(own, own + kGroupDepth, 0);
        groups_.parameters[row * count + group] = {
            input.parameters(part.row + row, group).scale, static_cast<float>(negated),
            static_cast<float>(-std::accumulate(own, own + kGroupDepth / 2, 0)), negated};
      }
    }
    return;
  }
  make_tiles(weight);
  for (int64_t index = 0; index < std::ssize(tiles_); ++index) {
    CodeBlock& tile = tiles_[index];
    tile.take_rows(codes + index * weight.tile_size(), depth);
    for (int64_t row = 0; row < rows_; ++row) {
      tile.parameters(row) = input.parameters(part.row + row, index);
    }
    tile.seal();
  }
}

void InputBlock::make_groups(const PackedWeight& weight) {
  const int64_t count = rows_ * ceil_div(weight.depth(), kGroupDepth);
  BlockLayout layout;
  const auto codes = layout.add<int8_t>(count * kGroupDepth);
  const auto parameters = layout.add<GroupParameters>(count);
  std::byte* scratch = thread_scratch(layout.bytes());
  groups_ = {codes.in(scratch), parameters.in(scratch), rows_,
             starts_from_plus_zero_ ? 0.0F : -0.0F};
}

void InputBlock::make_tiles(const PackedWeight& weight) {
  const int64_t bytes = CodeBlock::bytes_for(rows_, weight.tile_size());
  std::byte* scratch = thread_scratch(checked_mul(bytes, weight.tiles()));
  thread_local std::vector<CodeBlock> tiles;
  tiles.clear();
  for (int64_t index = 0; index < weight.tiles(); ++index) {
    const int64_t depth = std::min(weight.tile_size(), weight.depth() - index * weight.tile_size());
    tiles.emplace_back(rows_, depth, scratch + index * bytes);
  }
  tiles_ = tiles;
}

void InputBlock::multiply(const PackedWeight& weight, int64_t column, int64_t columns,
                          const ProductOutput& output) const {
  if (tiles_.size() == 1) {
    weight.multiply(tiles_.front(), 0, column, columns, output);
  } else if (!tiles_.empty()) {
    multiply_tiles(weight, column, columns, output);
  } else if (weight.input()) {
    weight.multiply(groups_, column, columns, output.floats());
  } else {
    weight.multiply(floats_, rows_, column, columns, output.floats());
  }
}

// All tiles go over a strip of the output while that strip is in the cache.
void InputBlock::multiply_tiles(const PackedWeight& weight, int64_t column, int64_t columns,
                                const ProductOutput& output) const {
  constexpr int64_t kStrip = 128;
  for (int64_t done = 0; done < columns; done += kStrip) {
    const int64_t width = std::min(kStrip, columns - done);
    const Epilogue whole = output.from(0, done).floats();
    for (int64_t row = 0; starts_from_plus_zero_ && row < rows_; ++row) {
      std::fill_n(whole.output + row * whole.output_stride, width, 0.0F);
    }
    for (int64_t tile = 0; tile < std::ssize(tiles_); ++tile) {
      Epilogue own = tile + 1 == std::ssize(tiles_)
                         ? whole
                         : Epilogue{.output = whole.output, .output_stride = whole.output_stride};
      own.earlier_tiles = tile > 0 || starts_from_plus_zero_ ? whole.output : nullptr;
      weight.multiply(tiles_[tile], tile, column + done, width, ProductOutput(own));
    }
  }
}

}  // namespace samebits
