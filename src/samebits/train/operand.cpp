#include "samebits/train/operand.h"

#include <bit>
#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"

namespace samebits {

namespace {

constexpr int64_t kMaskBits = 8;

// What calibration knows of some values. `low` is NaN if one was not finite.
struct Seen {
  void merge(const Seen& other) {
    low = std::min(low, other.low);
    high = std::max(high, other.high);
    if (!other.summary.squares.words.empty() || !other.summary.histogram.bins.empty()) {
      summary.merge(other.summary);
    }
  }

  float low = 0;
  float high = 0;
  Summary summary;
};

void mark_outside(const float* row, const Tile& tile, const ClipRange& range, uint8_t* mask) {
  for (int64_t at = tile.first, end = tile.first + tile.count; at < end;) {
    const int64_t byte = at / kMaskBits;
    unsigned bits = 0;
    for (const int64_t stop = std::min(end, (byte + 1) * kMaskBits); at < stop; ++at) {
      const unsigned outside = unsigned{row[at] < range.low} | unsigned{row[at] > range.high};
      bits |= outside << (at - byte * kMaskBits);
    }
    mask[byte] |= bits;
  }
}

// Calls body(first row, rows) for each strip.
void for_each_strip(const Context& context, const RowSource& x,
                    FunctionRef<void(int64_t, int64_t)> body) {
  context.pool.for_ranges(
      ceil_div(x.rows, x.strip), x.strip * x.depth, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin * x.strip; row < end * x.strip; row += x.strip) {
          body(row, std::min(x.strip, x.rows - row));
        }
      });
}

bool shares_ranges(const Recipe& recipe) { return !recipe.channelwise && !recipe.static_range; }

class Quantizer {
 public:
  Quantizer(const Context& context, const Shape& shape, const Recipe& recipe,
            std::span<const Tile> tiles, const std::optional<NoiseKey>& noise)
      : context_(context),
        recipe_(recipe),
        tiles_(tiles),
        noise_(noise),
        result_{Tensor(DType::kInt8, shape), recipe.format} {
    const Shape parameters{result_.rows(), std::ssize(tiles)};
    result_.scale = Tensor(DType::kFloat32, parameters);
    result_.zero_point = Tensor(DType::kInt8, parameters);
    if (recipe.keeps_mask) {
      result_.mask =
          Tensor::zeros(DType::kUInt8, {result_.rows(), ceil_div(result_.depth(), kMaskBits)});
    }
  }

  Operand run(const float* x) {
    if (shares_ranges(recipe_)) {
      choose_shared_ranges(x);
    }
    context_.pool.for_ranges(result_.rows(), result_.depth(), [&](int64_t begin, int64_t end) {
      quantize_rows(begin, end - begin, x + begin * result_.depth());
    });
    return result_;
  }

  // The recipe does not share ranges.
  Operand run(const RowSource& x) {
    for_each_strip(context_, x, [&](int64_t first, int64_t count) {
      BlockLayout layout;
      const auto slot = layout.add<float>(count * x.depth);
      float* strip = slot.in(thread_scratch(layout.bytes()));
      x.fill(first, count, strip);
      quantize_rows(first, count, strip);
    });
    return result_;
  }

 private:
  void quantize_rows(int64_t first, int64_t count, const float* x) {
    std::vector<float> dithered(noise_ ? result_.depth() : 0);
    for (int64_t row = first; row < first + count; ++row, x += result_.depth()) {
      for (int64_t tile = 0; tile < std::ssize(tiles_); ++tile) {
        quantize_tile(row, x, tile, dithered.data());
      }
    }
  }

  Seen observe(const float* row, const Tile& tile, Needs needs) const {
    const std::span values(row + tile.first, tile.count);
    Seen seen;
    context_.kernels.widen_range(values.data(), tile.count, false, &seen.low, &seen.high);
    if (needs == Needs::kSquares && !std::isnan(seen.low)) {
      seen.summary.squares.add(values);
    } else if (needs == Needs::kHistogram && !std::isnan(seen.low)) {
      seen.summary.histogram.add(values);
    }
    return seen;
  }

  ClipRange choose(const Seen& seen) const {
    return recipe_.method.choose({seen.low, seen.high, seen.summary, recipe_.format->type()});
  }

  // A row that is not finite takes no part, so that it spoils no other.
  void choose_shared_ranges(const float* x) {
    std::vector<Seen> totals;
    for (const Tile& tile : tiles_) {
      totals.resize(std::max(std::ssize(totals), tile.number + 1));
      for (int64_t row = 0; row < result_.rows(); ++row) {
        const Seen seen = observe(x + row * result_.depth(), tile, recipe_.method.needs());
        if (!std::isnan(seen.low)) {
          totals[tile.number].merge(seen);
        }
      }
    }
    for (const Seen& total : totals) {
      shared_.push_back(choose(total));
    }
  }

  ClipRange range_for(const Tile& tile, const Seen& seen) const {
    if (std::isnan(seen.low)) {
      return {NAN, NAN, true};
    }
    if (recipe_.static_range) {
      return *recipe_.static_range;
    }
    return shared_.empty() ? choose(seen) : shared_[tile.number];
  }

  void quantize_tile(int64_t row, const float* x, int64_t index, float* dithered) {
    const Tile& tile = tiles_[index];
    const bool has_own_range = shared_.empty() && !recipe_.static_range;
    const Seen seen = observe(x, tile, has_own_range ? recipe_.method.needs() : Needs::kRangeOnly);
    const ClipRange range = range_for(tile, seen);
    const auto [scale, zero_point] = recipe_.format->parameters_for(range);
    // Zeros alone would have the scale 1, which folded into a gradient would drown the other rows.
    const bool is_blank = has_own_range && recipe_.method.reads_data() && seen.low == seen.high;
    result_.scale.data<float>()[row * std::ssize(tiles_) + index] = is_blank ? 0 : scale;
    result_.zero_point.data<int8_t>()[row * std::ssize(tiles_) + index] =
        static_cast<int8_t>(zero_point);

    const int64_t first = row * result_.depth() + tile.first;
    const float* values = x + tile.first;
    float inverse = 1 / scale;
    if (noise_) {
      const NoiseKey key{noise_->counter + static_cast<uint32_t>(first), noise_->salt};
      context_.kernels.dither(values, tile.count, std::exchange(inverse, 1), key, dithered);
      values = dithered;
    }
    recipe_.format->encode(context_.kernels, values, tile.count, inverse, zero_point,
                           result_.values.data<int8_t>() + first);
    if (result_.mask && (seen.low < range.low || seen.high > range.high)) {
      mark_outside(x, tile, range, result_.mask.data<uint8_t>() + row * result_.mask.shape()[1]);
    }
  }

  const Context& context_;

  const Recipe& recipe_;
  std::span<const Tile> tiles_;
  std::optional<NoiseKey> noise_;
  // By the tiles' numbers; empty if every row has its own.
  std::vector<ClipRange> shared_;
  Operand result_;
};

}  // namespace

std::vector<Tile> tiles_of(std::span<const int64_t> group_sizes, int64_t tile_size) {
  std::vector<Tile> tiles;
  int64_t first = 0;
  for (int64_t left : group_sizes) {
    for (int64_t number = 0; number == 0 || left > 0; ++number) {
      const int64_t count = tile_size > 0 ? std::min(tile_size, left) : left;
      tiles.push_back({first, count, number});
      first += count;
      left -= count;
    }
  }
  return tiles;
}

Operand quantize_operand(const Context& context, const Tensor& x, const Recipe& recipe,
                         std::span<const Tile> tiles, const std::optional<NoiseKey>& noise) {
  return recipe.format == nullptr
             ? Operand{x}
             : Quantizer(context, x.shape(), recipe, tiles, noise).run(x.data<float>());
}

Operand quantize_operand(const Context& context, const RowSource& x, const Recipe& recipe,
                         std::span<const Tile> tiles, const std::optional<NoiseKey>& noise) {
  if (recipe.format != nullptr && !shares_ranges(recipe)) {
    return Quantizer(context, {x.rows, x.depth}, recipe, tiles, noise).run(x);
  }
  Tensor whole(DType::kFloat32, {x.rows, x.depth});
  for_each_strip(context, x, [&](int64_t first, int64_t count) {
    x.fill(first, count, whole.data<float>() + first * x.depth);
  });
  return quantize_operand(context, whole, recipe, tiles, noise);
}

Operand dequantize_operand(const Context& context, const Operand& operand,
                           std::span<const Tile> tiles) {
  if (operand.format == nullptr) {
    return operand;
  }
  Tensor floats = Tensor(DType::kFloat32, operand.values.shape());
  context.pool.for_ranges(operand.rows(), operand.depth(), [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * std::ssize(tiles); at < end * std::ssize(tiles); ++at) {
      const Tile& tile = tiles[at % std::ssize(tiles)];
      const int64_t first = at / std::ssize(tiles) * operand.depth() + tile.first;
      operand.format->decode(context.kernels, operand.values.data<int8_t>() + first, tile.count,
                             operand.scale ? operand.scale.data<float>()[at] : 1,
                             operand.zero_point.data<int8_t>()[at], floats.data<float>() + first);
    }
  });
  return {floats};
}

void clip_gradient(const Context& context, const Tensor& mask, Tensor& gradient) {
  if (!mask || gradient.count() == 0) {
    return;
  }
  const int64_t rows = mask.rank() == 2 ? mask.shape()[0] : 0;
  const int64_t depth = rows == 0 ? 0 : gradient.count() / rows;
  const int64_t bytes = ceil_div(depth, kMaskBits);
  if (mask.dtype() != DType::kUInt8 || rows * depth != gradient.count() ||
      mask.shape()[1] != bytes) {
    throw ValueError("the saved mask is ", mask.dtype(), mask.shape(),
                     ", which does not fit a gradient of shape ", gradient.shape());
  }
  context.pool.for_ranges(rows, depth, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* values = gradient.data<float>() + row * depth;
      for (int64_t byte = 0; byte < bytes; ++byte) {
        for (unsigned bits = mask.data<uint8_t>()[row * bytes + byte]; bits != 0;
             bits &= bits - 1) {
          values[std::min(byte * kMaskBits + std::countr_zero(bits), depth - 1)] = 0;
        }
      }
    }
  });
}

}  // namespace samebits
