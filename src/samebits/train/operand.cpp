#include "samebits/train/operand.h"

#include <bit>
#include <cmath>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/calib/table_scales.h"
#include "samebits/ops/strided.h"
#include "samebits/ops/trellis.h"

namespace samebits {

namespace {

constexpr int64_t kMaskBits = 8;

// What calibration knows of some values. `low` is NaN if one of them was not finite.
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

// The zero point is that of int8 codes. The scale is NaN if the range is not finite.
ScaleAndZero byte_parameters(const ClipRange& range, const Format& format, float tensor_scale) {
  if (!std::isfinite(range.symmetric ? range.high : range.high - range.low)) {
    return {NAN, 0};
  }
  if (const CodeTable* table = format.scale_table) {
    return {table->values[block_scale_code(format, range.high, tensor_scale)] * tensor_scale, 0};
  }
  if (format.table != nullptr) {
    const float scale = range.high / format.table->largest;
    return {scale < kSmallestScale ? 1 : scale, 0};
  }
  const ScaleAndZero own = parameters_for(range, format);
  return {own.scale, own.zero_point - middle_code(format)};
}

// Rounds x * inverse to nearest, ties to even, and saturates.
void encode(const Kernels& kernels, const Format& format, const float* x, int64_t count,
            float inverse, float zero_point, uint8_t* codes) {
  if (const CodeTable* table = format.table) {
    std::transform(x, x + count, codes, [inverse, nearest = table->nearest](float one) {
      return nearest(one * inverse);
    });
    return;
  }
  const auto half = static_cast<float>(1 << (format.bits - 1));
  kernels.quantize(
      {x, count, {&inverse, &zero_point, false}, false, -half, half - 1, CodeType::kInt8, codes});
}

// Calls body(first row, rows) for each strip.
void for_each_strip(const Context& context, const RowSource& x,
                    FunctionRef<void(int64_t, int64_t)> body) {
  for_each_index(context.pool, ceil_div(x.rows, x.strip), x.strip * x.depth, [&](int64_t strip) {
    body(strip * x.strip, std::min(x.strip, x.rows - strip * x.strip));
  });
}

// NaN if an element is not finite.
float largest_magnitude(const Kernels& kernels, const float* x, int64_t count) {
  float low = 0;
  float high = 0;
  kernels.widen_range(x, count, false, &low, &high);
  return std::isnan(low) ? NAN : std::max(-low, high);
}

bool shares_ranges(const OperandRule& rule) { return !rule.channelwise && !rule.static_range; }

class Quantizer {
 public:
  Quantizer(const Context& context, const Shape& shape, const OperandRule& rule,
            std::span<const int64_t> widths, const std::optional<NoiseKey>& noise,
            const Tensor& codes = {})
      : context_(context), rule_(rule), rows_(shape[0]), depth_(shape[1]), noise_(noise) {
    int64_t first = 0;
    for (const int64_t width : widths) {
      std::vector<Tile> tiles = tiles_of(width, rule.tile_size);
      const Shape parameters{rows_, std::ssize(tiles)};
      parts_.push_back(
          {first, std::move(tiles), codes ? codes : Tensor(DType::kInt8, {rows_, width}),
           Tensor(DType::kFloat32, parameters), Tensor(DType::kInt8, parameters),
           rule.keeps_mask ? Tensor::zeros(DType::kUInt8, {rows_, ceil_div(width, kMaskBits)})
                           : Tensor()});
      first += width;
    }
  }

  std::vector<Operand> run(const float* x) {
    if (shares_ranges(rule_)) {
      choose_shared_ranges(x);
    }
    if (rule_.format->has_tensor_scale && rule_.is_weight) {
      float bound = 0;
      for (int64_t row = 0; row < rows_; ++row) {
        bound = std::fmax(bound, largest_magnitude(context_.kernels, x + row * depth_, depth_));
      }
      tensor_scale_ = tensor_scale_for(*rule_.format, bound);
    }
    context_.pool.for_ranges(rows_, depth_, [&](int64_t begin, int64_t end) {
      quantize_rows(begin, end - begin, x + begin * depth_);
    });
    return operands();
  }

  // Only for a rule whose rows do not share ranges.
  std::vector<Operand> run(const RowSource& x) {
    for_each_strip(context_, x, [&](int64_t first, int64_t count) {
      BlockLayout layout;
      const auto slot = layout.add<float>(count * x.depth);
      float* strip = slot.in(thread_scratch(layout.bytes()));
      x.fill(first, count, strip);
      quantize_rows(first, count, strip);
    });
    return operands();
  }

 private:
  // An operand that is being made of x's columns from `first` on.
  struct Part {
    int64_t first;
    std::vector<Tile> tiles;
    Tensor codes;
    Tensor scale;
    Tensor zero_point;
    Tensor mask;
  };

  std::vector<Operand> operands() const {
    std::vector<Operand> operands;
    for (const Part& part : parts_) {
      operands.push_back(
          {byte_codes(*rule_.format, part.codes, part.scale, part.zero_point, rule_.tile_size),
           part.mask, tensor_scale_});
    }
    return operands;
  }

  void quantize_rows(int64_t first, int64_t count, const float* x) {
    std::vector<float> dithered(noise_ ? depth_ : 0);
    for (int64_t row = first; row < first + count; ++row, x += depth_) {
      const float tensor_scale =
          rule_.format->has_tensor_scale && !rule_.is_weight
              ? tensor_scale_for(*rule_.format, largest_magnitude(context_.kernels, x, depth_))
              : tensor_scale_;
      for (Part& part : parts_) {
        for (int64_t tile = 0; tile < std::ssize(part.tiles); ++tile) {
          quantize_tile(part, row, x + part.first, tile, tensor_scale, dithered.data());
        }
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
    return rule_.method.choose({seen.low, seen.high, seen.summary, *rule_.format});
  }

  // The nth tiles of all rows and parts share a range. A tile that is not finite is left out, so
  // that it spoils no other.
  void choose_shared_ranges(const float* x) {
    std::vector<Seen> totals;
    for (const Part& part : parts_) {
      totals.resize(std::max(totals.size(), part.tiles.size()));
      for (size_t tile = 0; tile < part.tiles.size(); ++tile) {
        for (int64_t row = 0; row < rows_; ++row) {
          const Seen seen =
              observe(x + row * depth_ + part.first, part.tiles[tile], rule_.method.needs());
          if (!std::isnan(seen.low)) {
            totals[tile].merge(seen);
          }
        }
      }
    }
    for (const Seen& total : totals) {
      shared_.push_back(choose(total));
    }
  }

  ClipRange range_for(int64_t tile, const Seen& seen) const {
    if (std::isnan(seen.low)) {
      return {NAN, NAN, true};
    }
    if (rule_.static_range) {
      return *rule_.static_range;
    }
    return shared_.empty() ? choose(seen) : shared_[tile];
  }

  // x is the part's stretch of the row.
  void quantize_tile(Part& part, int64_t row, const float* x, int64_t index, float tensor_scale,
                     float* dithered) {
    const Tile& tile = part.tiles[index];
    const bool has_own_range = shared_.empty() && !rule_.static_range;
    const Seen seen = observe(x, tile, has_own_range ? rule_.method.needs() : Needs::kRangeOnly);
    const ClipRange range = range_for(index, seen);
    const auto [scale, zero_point] = byte_parameters(range, *rule_.format, tensor_scale);
    // Zeros alone would have the scale 1, which folded into a gradient would drown the other rows.
    const bool is_blank = has_own_range && rule_.method.reads_data() && seen.low == seen.high;
    const int64_t group = row * std::ssize(part.tiles) + index;
    part.scale.data<float>()[group] = is_blank ? 0 : scale;
    part.zero_point.data<int8_t>()[group] = static_cast<int8_t>(zero_point);

    const float* values = x + tile.first;
    float inverse = 1 / scale;
    if (noise_) {
      const auto element = static_cast<uint32_t>(row * depth_ + part.first + tile.first);
      context_.kernels.dither(values, tile.count, std::exchange(inverse, 1),
                              {noise_->counter + element, noise_->salt}, dithered);
      values = dithered;
    }
    encode(context_.kernels, *rule_.format, values, tile.count, inverse,
           static_cast<float>(zero_point),
           part.codes.data<uint8_t>() + row * part.codes.shape()[1] + tile.first);
    if (part.mask && (seen.low < range.low || seen.high > range.high)) {
      mark_outside(x, tile, range, part.mask.data<uint8_t>() + row * part.mask.shape()[1]);
    }
  }

  const Context& context_;
  const OperandRule& rule_;
  int64_t rows_;
  int64_t depth_;
  std::optional<NoiseKey> noise_;
  float tensor_scale_ = 1;
  // One for each tile of a row; empty if every row has ranges of its own.
  std::vector<ClipRange> shared_;
  std::vector<Part> parts_;
};

}  // namespace

std::vector<Tile> tiles_of(int64_t depth, int64_t tile_size) {
  std::vector<Tile> tiles;
  for (int64_t first = 0; tiles.empty() || first < depth; first += tiles.back().count) {
    tiles.push_back({first, std::min(tile_size > 0 ? tile_size : depth, depth - first)});
  }
  return tiles;
}

QTensor trellis_operand(const Context& context, const Tensor& matrix, const Format& format) {
  const int64_t depth = matrix.shape()[1];
  const Grouping grouping(matrix.shape(), {0, {}});
  Tensor finite = matrix.clone();
  Tensor bounds(DType::kFloat32, {matrix.shape()[0]});
  std::vector<int64_t> spoiled;
  for (int64_t row = 0; row < bounds.count(); ++row) {
    float* weights = finite.data<float>() + row * depth;
    float& bound = bounds.data<float>()[row] = largest_magnitude(context.kernels, weights, depth);
    if (std::isnan(bound)) {
      spoiled.push_back(row);
      std::fill_n(weights, depth, bound = 0);
    }
  }
  const QTensor codes = quantize_to_trellis(
      context, finite, trellis_scales(context, finite, format, grouping, bounds));
  Tensor scale = codes.scale();
  for (const int64_t row : spoiled) {
    scale.data<float>()[row] = NAN;
  }
  return codes;
}

Operand quantize_operand(const Context& context, const Tensor& x, const OperandRule& rule,
                         const Tensor& codes) {
  const Shape matrix{x.shape().count(0, x.rank() - 1), x.shape().back()};
  if (rule.format == nullptr) {
    return {QTensor::of_floats(x.reshaped(matrix))};
  }
  if (!rule.format->is_trellis()) {
    return Quantizer(context, matrix, rule, std::array{matrix[1]}, {}, codes)
        .run(x.data<float>())
        .front();
  }
  Tensor levels = codes ? codes : Tensor(DType::kInt8, matrix);
  Tensor scale(DType::kFloat32, {matrix[0]});
  const Shape one{x.rank() > 1 ? x.shape()[x.rank() - 2] : 1, matrix[1]};
  for (int64_t row = 0; row < matrix[0]; row += one[0]) {
    const Tensor floats(DType::kFloat32, one, x.data<float>() + row * one[1]);
    const QTensor own = to_byte_codes(context, trellis_operand(context, floats, *rule.format));
    std::copy_n(own.storage().data(), one.count(), levels.data() + row * one[1]);
    std::copy_n(own.scale().data<float>(), one[0], scale.data<float>() + row);
  }
  return {byte_codes(*rule.format, levels, scale, Tensor::zeros(DType::kInt8, scale.shape()))};
}

std::vector<Operand> quantize_parts(const Context& context, const Tensor& x,
                                    const OperandRule& rule, std::span<const int64_t> widths,
                                    const std::optional<NoiseKey>& noise) {
  return rule.format == nullptr
             ? std::vector{Operand{QTensor::of_floats(x)}}
             : Quantizer(context, x.shape(), rule, widths, noise).run(x.data<float>());
}

std::vector<Operand> quantize_parts(const Context& context, const RowSource& x,
                                    const OperandRule& rule, std::span<const int64_t> widths,
                                    const std::optional<NoiseKey>& noise) {
  if (rule.format != nullptr && !shares_ranges(rule)) {
    return Quantizer(context, {x.rows, x.depth}, rule, widths, noise).run(x);
  }
  Tensor whole(DType::kFloat32, {x.rows, x.depth});
  for_each_strip(context, x, [&](int64_t first, int64_t count) {
    x.fill(first, count, whole.data<float>() + first * x.depth);
  });
  return quantize_parts(context, whole, rule, widths, noise);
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
  for_each_index(context.pool, rows, depth, [&](int64_t row) {
    float* values = gradient.data<float>() + row * depth;
    for (int64_t byte = 0; byte < bytes; ++byte) {
      for (unsigned bits = mask.data<uint8_t>()[row * bytes + byte]; bits != 0; bits &= bits - 1) {
        values[std::min(byte * kMaskBits + std::countr_zero(bits), depth - 1)] = 0;
      }
    }
  });
}

}  // namespace samebits
