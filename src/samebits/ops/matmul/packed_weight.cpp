#include "samebits/ops/matmul/packed_weight.h"

#include "samebits/base/checked.h"
#include "samebits/base/half.h"
#include "samebits/base/memory.h"
#include "samebits/base/slabs.h"
#include "samebits/ops/matmul/product_parts.h"

namespace samebits {

namespace {

// Narrow codes are expanded to int8 this many columns at a time.
constexpr int64_t kExpandedColumns = 128;

WeightKind kind_of(const Format& format, bool takes_long_tiles) {
  switch (format.unpacked) {
    case DType::kFloat32:
      return WeightKind::kFloat32;
    case DType::kFloat16:
      return WeightKind::kFloat16;
    case DType::kBFloat16:
      return WeightKind::kBFloat16;
    default:
      return takes_long_tiles && !format.is_packed() ? WeightKind::kInt8 : WeightKind::kCodes;
  }
}

int64_t count_pieces(int64_t depth, int64_t size) {
  return depth > size ? ceil_div(depth, size) : 1;
}

WeightView<void> columns_of(WeightView<void> codes, const Format& format, int64_t first,
                            int64_t count) {
  codes.data = static_cast<const std::byte*>(codes.data) +
               first * codes.column_stride * size_of(format.unpacked);
  codes.columns = count;
  return codes;
}

}  // namespace

// The scales and zero points of a weight's columns.
class PackedWeight::Parameters {
 public:
  Parameters(const Quantization& given, int64_t first_channel, int64_t depth, int64_t columns)
      : format(given.format()),
        tile_size(
            std::max<int64_t>(std::min(given.granularity().tile_size.value_or(depth), depth), 1)),
        tiles(count_pieces(depth, tile_size)),
        given_(given),
        first_channel_(first_channel),
        columns_(format.is_plain() || given.grouping().groups() == 0 ? 0 : columns) {}

  bool has_zero_points() const {
    const int64_t middle = format.lowest + (int64_t{1} << (format.bits - 1));
    return format.is_integer() && (given_.zero_point() || middle != 0) &&
           any_group([&](int64_t group) { return given_.zero_point_of(group) != middle; });
  }

  bool has_half_scales() const {
    return tiles > 1 &&
           (given_.scale().dtype() == DType::kFloat16 || !any_group([&](int64_t group) {
              const float scale = given_.scale_of(group);
              return float_from_half(half_from_float(scale)) != scale;
            }));
  }

  // Writes the columns [first, end) of a part whose first weight is number k of each column.
  void write(const PackedMatrix& part, int64_t k, int64_t first, int64_t end) const {
    const int64_t first_tile = k / tile_size;
    for (int64_t column = first; column < std::min(end, columns_); ++column) {
      int64_t group = first_group(column) + first_tile;
      int64_t at = column / kPanelColumns * kPanelColumns * part.tiles + column % kPanelColumns;
      for (int64_t tile = 0; tile < part.tiles; ++tile, ++group, at += kPanelColumns) {
        if (part.half_scales != nullptr) {
          part.half_scales[at] = half_from_float(given_.scale_of(group));
        } else {
          part.scales[at] = given_.scale_of(group);
        }
        if (part.zero_points != nullptr) {
          part.zero_points[at] = stored_zero_point(group);
        }
      }
    }
  }

  const Format& format;
  int64_t tile_size;
  int64_t tiles;

 private:
  int64_t first_group(int64_t column) const {
    const int64_t channel = first_channel_ + column;
    const int64_t channels = given_.grouping().channels();
    return (channel < channels ? channel : channel % channels) * tiles;
  }

  template <typename Test>
  bool any_group(Test test) const {
    for (int64_t column = 0; column < columns_; ++column) {
      for (int64_t group = first_group(column), end = group + tiles; group < end; ++group) {
        if (test(group)) {
          return true;
        }
      }
    }
    return false;
  }

  uint8_t stored_zero_point(int64_t group) const {
    const int64_t zero_point = given_.zero_point_of(group);
    if (zero_point < format.lowest || zero_point > format.highest) {
      throw ValueError("the weight has the zero point ", zero_point, ", outside ", format.name,
                       "'s range of ", format.lowest, " to ", format.highest);
    }
    return static_cast<uint8_t>(zero_point - format.lowest);
  }

  const Quantization& given_;
  int64_t first_channel_;
  // How many columns have any parameters.
  int64_t columns_;
};

int64_t largest_sum(int64_t depth, bool weights_have_zero_points) {
  return checked_mul(depth,
                     int64_t{UINT8_MAX} * (weights_have_zero_points ? UINT8_MAX : kCodeOffset));
}

void check_packable(const Quantization& weight, int64_t output_axis) {
  const Format& format = weight.format();
  if (!format.is_plain() && format.bits > 8) {
    throw TypeError("weight is ", format.name, "; a layer takes codes of 8 bits or fewer");
  }
  const auto [axis, tile_size] = weight.granularity();
  if (axis.value_or(output_axis) != output_axis || (tile_size && output_axis != 0)) {
    throw ValueError("weight has ",
                     axis.value_or(output_axis) != output_axis ? concat("axis ", *axis)
                                                               : concat("tile_size ", *tile_size),
                     "; a layer takes one scale, or one for each output (axis=", output_axis, ")");
  }
  if (weight.has_float_zero_point()) {
    throw TypeError("weight has float zero points; a layer takes integer ones");
  }
}

PackedWeight::PackedWeight(const Kernels& kernels, int64_t depth, int64_t columns,
                           std::optional<InputTiles> input)
    : kernels_(&kernels),
      depth_(depth),
      columns_(columns),
      input_(input),
      tile_size_(input && input->tile_size > 0 ? std::min(input->tile_size, depth) : depth),
      tiles_(count_pieces(depth, tile_size_)) {}

PackedWeight::PackedWeight(const Context& context, const QTensor& matrix, int output_axis,
                           std::optional<InputTiles> input)
    : PackedWeight(context.kernels, matrix.shape()[1 - output_axis], matrix.shape()[output_axis],
                   input) {
  check_packable(matrix, output_axis);
  const Format& format = matrix.format();
  if (format.blocks != nullptr) {
    pack_blocks(context.pool, matrix);
    return;
  }
  const Tensor transposed = output_axis == 1 ? matrix.codes() : Tensor();
  build(context.pool, {matrix, 0, depth_, columns_}, [&](int64_t first, int64_t count) {
    if (transposed) {
      const WeightView<void> all{transposed.data(), depth_, columns_, columns_, 1};
      pack(first, columns_of(all, format, first, count), format);
      return;
    }
    // Narrow codes are unpacked a few rows at a time, so that the whole never is.
    for (int64_t row = first; row < first + count; row += kPanelColumns) {
      const int64_t rows = std::min(kPanelColumns, first + count - row);
      pack(row, {matrix.rows(row, rows).codes().data(), depth_, rows, 1, depth_}, format);
    }
  });
}

PackedWeight::PackedWeight(const Context& context, const WeightView<void>& codes,
                           const Quantization& quantization, int64_t first_channel,
                           std::optional<InputTiles> input)
    : PackedWeight(context.kernels, codes.depth, codes.columns, input) {
  const Format& format = quantization.format();
  build(context.pool, {quantization, first_channel, depth_, columns_},
        [&](int64_t first, int64_t count) {
          pack(first, columns_of(codes, format, first, count), format);
        });
}

PackedWeight::PackedWeight(const Context& context, const WeightView<float>& values)
    : PackedWeight(
          context,
          {values.data, values.depth, values.columns, values.depth_stride, values.column_stride},
          Quantization::as_stored(format_of(DType::kFloat32), {{}, {}}, {}), 0, std::nullopt) {}

void PackedWeight::build(ThreadPool& pool, const Parameters& parameters,
                         FunctionRef<void(int64_t, int64_t)> pack_range) {
  plan_parts(parameters);
  allocate_parts(parameters);
  const int64_t panels = ceil_div(columns_, kPanelColumns);
  pool.for_ranges(panels, depth_ * kPanelColumns, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kPanelColumns;
    const int64_t last = std::min(end * kPanelColumns, columns_);
    pack_range(first, last - first);
    int64_t k = 0;
    for (const PackedMatrix& part : parts_) {
      parameters.write(part, k, first, last);
      k += part.depth;
    }
  });
  for (const PackedMatrix& part : parts_) {
    kernels_->finish_packing(part);
  }
}

void PackedWeight::plan_parts(const Parameters& parameters) {
  const Format& format = parameters.format;
  if (input_ && !format.multiplies_as_integers()) {
    throw TypeError("the weight is ", format.name, "; a quantized input needs integer weights");
  }
  if (input_ && parameters.tiles > 1 && parameters.tile_size % tile_size_ != 0) {
    throw ValueError("the input has tiles of ", tile_size_, " and the weight of ",
                     parameters.tile_size, "; the weight's must be a multiple of the input's");
  }
  const WeightKind kind = kind_of(format, input_ && (*input_ != kGroupTiles || tiles_ == 1));
  if (kind != WeightKind::kInt8) {
    parts_ = {
        {kind, format.bits, depth_, columns_, nullptr, parameters.tile_size, parameters.tiles}};
    if (format.table != nullptr) {
      parts_.front().values = format.table->values.data();
      parts_.front().mantissa_bits = format.table->mantissa_bits;
    }
    parts_.front().levels = format.levels;
    takes_groups_ = input_ == kGroupTiles && !format.is_trellis();
    return;
  }
  for (int64_t tile = 0; tile < tiles_; ++tile) {
    const int64_t size = std::min(tile_size_, depth_ - tile * tile_size_);
    for (int64_t k = 0; k == 0 || k < size; k += kMaxInt8Depth) {
      parts_.push_back({kind, format.bits, std::min(kMaxInt8Depth, size - k), columns_});
    }
  }
}

// All parts share one block: each part's weights, its scales and its zero points.
void PackedWeight::allocate_parts(const Parameters& parameters) {
  const bool has_scales = !parameters.format.is_plain();
  const bool has_zero_points = has_scales && parameters.has_zero_points();
  const bool are_halves = parts_.front().kind == WeightKind::kCodes && parameters.has_half_scales();
  const int64_t count = round_up(columns_, kPanelColumns) * parts_.front().tiles;
  const int64_t scale_bytes = has_scales ? round_up(count * (are_halves ? 2 : 4), kAlignment) : 0;
  const int64_t parameter_bytes = scale_bytes + (has_zero_points ? round_up(count, kAlignment) : 0);
  const auto weight_bytes = [&](const PackedMatrix& part) {
    return round_up(kernels_->packed_bytes(part), kAlignment);
  };
  for (const PackedMatrix& part : parts_) {
    bytes_ += weight_bytes(part) + parameter_bytes;
  }
  memory_ = allocate_weights(bytes_);
  std::byte* next = memory_.get();
  for (PackedMatrix& part : parts_) {
    part.data = next;
    std::byte* scales = next + weight_bytes(part);
    part.half_scales = are_halves ? reinterpret_cast<uint16_t*>(scales) : nullptr;
    part.scales = has_scales && !are_halves ? reinterpret_cast<float*>(scales) : nullptr;
    part.zero_points = has_zero_points ? reinterpret_cast<uint8_t*>(scales + scale_bytes) : nullptr;
    next = std::fill_n(scales, parameter_bytes, std::byte{0});
  }
}

void PackedWeight::pack(int64_t column, WeightView<void> source, const Format& format) {
  for (const PackedMatrix& part : parts_) {
    source.depth = part.depth;
    kernels_->pack(part, column, source, format.is_integer() && format.is_signed());
    // Only kInt8, whose elements are bytes, has a next part.
    source.data = static_cast<const std::byte*>(source.data) + part.depth * source.depth_stride;
  }
}

bool PackedWeight::shares_input_with(const PackedWeight& other) const {
  return depth_ == other.depth_ && input_ == other.input_ && takes_groups_ == other.takes_groups_;
}

std::span<const float> PackedWeight::scales() const {
  return {parts_.front().scales, static_cast<size_t>(columns_)};
}

int64_t PackedWeight::largest_sum() const {
  return samebits::largest_sum(tile_size_, parts_.front().zero_points != nullptr);
}

void PackedWeight::read_row(int64_t output, float* to) const {
  for (const PackedMatrix& part : parts_) {
    kernels_->read_column(part, output, to);
    to += part.depth;
  }
}

void PackedWeight::multiply(StridedRows input, int64_t rows, int64_t column, int64_t columns,
                            const Epilogue& output) const {
  const PackedMatrix& weights = parts_.front();
  thread_local ReusedBuffer scratch;
  kernels_->float_product({input, rows, weights, column, columns,
                           scratch.reserve(kernels_->scratch_bytes(weights, rows)), output});
}

void PackedWeight::multiply(const GroupBlock& block, int64_t column, int64_t columns,
                            const Epilogue& output) const {
  kernels_->group_product({block.codes, block.parameters, block.rows, parts_.front(), column,
                           columns, block.start, output});
}

void PackedWeight::multiply(CodeBlock& block, int64_t tile, int64_t column, int64_t columns,
                            const ProductOutput& output) const {
  const bool is_wide = tile_size_ > kMaxInt8Depth || largest_sum() > INT32_MAX || output.is_wide();
  if (const Levels* levels = parts_.front().levels;
      levels != nullptr && levels->is_trellis && tiles_ == 1 && !is_wide && block.is_symmetric() &&
      output.floats().output != nullptr) {
    return block.multiply(*kernels_, 0, parts_.front(), column, columns,
                          output.for_kernel(nullptr));
  }
  const bool is_expanded = parts_.front().kind == WeightKind::kCodes;
  const int64_t strip = is_wide ? kColumnUnit : is_expanded ? kExpandedColumns : columns;
  for (int64_t done = 0; done < columns; done += strip) {
    const int64_t width = std::min(strip, columns - done);
    if (is_wide) {
      multiply_in_int64(block, tile, column + done, width, output.from(0, done));
      continue;
    }
    const auto [weights, first] = int8_columns(tile, 0, column + done, width);
    block.multiply(*kernels_, 0, weights, first, width,
                   output.from(0, done).for_kernel(weights.scales + first));
  }
}

std::pair<PackedMatrix, int64_t> PackedWeight::int8_columns(int64_t tile, int64_t k, int64_t column,
                                                            int64_t columns) const {
  const PackedMatrix& codes = parts_.front();
  if (codes.kind == WeightKind::kInt8) {
    return {parts_[tile * count_pieces(tile_size_, kMaxInt8Depth) + k / kMaxInt8Depth], column};
  }
  const int64_t first = tile * tile_size_ + k;
  PackedMatrix wide{WeightKind::kInt8, 8, std::min({kMaxInt8Depth, tile_size_ - k, depth_ - first}),
                    columns};
  BlockLayout layout;
  const auto data = layout.add<std::byte>(kernels_->packed_bytes(wide));
  const auto scales = layout.add<float>(kExpandedColumns);
  const auto zero_points = layout.add<uint8_t>(kExpandedColumns);
  thread_local ReusedBuffer buffer;
  std::byte* memory = buffer.reserve(layout.bytes());
  wide.data = data.in(memory);
  wide.scales = scales.in(memory);
  wide.zero_points = codes.zero_points != nullptr ? zero_points.in(memory) : nullptr;
  kernels_->expand_codes(codes, first, column, wide);
  return {wide, 0};
}

// For at most kColumnUnit columns. The kernel gives each kMaxInt8Depth's sums without the weights'
// zero points, which always fit in int32.
void PackedWeight::multiply_in_int64(CodeBlock& block, int64_t tile, int64_t column,
                                     int64_t columns, const ProductOutput& output) const {
  std::array<int64_t, kBlockRows * kColumnUnit> totals{};
  std::array<int32_t, kBlockRows * kColumnUnit> sums{};
  const SumFinish raw = ProductOutput(sums.data(), kColumnUnit).for_kernel(nullptr);
  const float* scales = nullptr;
  const uint8_t* zero_points = nullptr;
  for (int64_t k = 0; k == 0 || k < block.depth(); k += kMaxInt8Depth) {
    auto [weights, first] = int8_columns(tile, k, column, columns);
    scales = weights.scales + first;
    zero_points = weights.zero_points != nullptr ? weights.zero_points + first : nullptr;
    weights.zero_points = nullptr;
    block.multiply(*kernels_, k, weights, first, columns, raw);
    std::transform(sums.begin(), sums.begin() + block.rows() * kColumnUnit, totals.begin(),
                   totals.begin(), std::plus<>());
  }
  for (int64_t row = 0; row < block.rows(); ++row) {
    const std::span<int64_t> own(&totals[row * kColumnUnit], columns);
    const int64_t code_sum = zero_points != nullptr ? block.centred_sum(row) : 0;
    for (int64_t i = 0; code_sum != 0 && i < columns; ++i) {
      own[i] -= (zero_points[i] - kCodeOffset) * code_sum;
    }
    output.from(row, 0).finish_row(*kernels_, own, block.parameters(row).scale, scales);
  }
}

}  // namespace samebits
