#include "samebits/ops/matmul/int8_matrix.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/ops/quantize.h"

namespace samebits {

namespace {

// Threads get columns in whole tiles of the widest backend, and rows in whole groups of AVX2's.
constexpr int64_t kColumnUnit = 64;
constexpr int64_t kRowUnit = 8;
constexpr int64_t kDepthUnit = kQuad * kQuadsPerStep;
constexpr int64_t kMinTaskProducts = int64_t{1} << 17;
constexpr int64_t kBlocksThatBalance = 4;

// An odd number of cache lines keeps the rows out of each other's cache sets.
int64_t row_stride(int64_t depth) {
  return (ceil_div(depth + CodeBlock::kSlack, kAlignment) | 1) * kAlignment;
}

}  // namespace

Int8Weights::Int8Weights(const Tensor& given, int64_t channels, const Tensor& scale,
                         const Tensor& zero_point)
    : codes(given) {
  const int32_t shift = given.dtype() == DType::kUInt8 ? kCodeOffset : 0;
  if (shift != 0) {
    codes = Tensor(DType::kInt8, given.shape());
    flip_signs(given.data<uint8_t>(), given.count(), codes.data<uint8_t>());
  }
  for (int64_t channel = 0; channel < channels; ++channel) {
    scales.push_back(scale ? scale.data<float>()[channel % scale.count()] : 1);
    const int64_t zero = zero_point ? zero_point.integer_at(channel % zero_point.count()) : 0;
    zero_points.push_back(static_cast<int32_t>(zero - shift));
  }
}

Int8Weights Int8Weights::of(const QTensor& weight, int64_t axis) {
  const Granularity& granularity = weight.grouping().granularity();
  if (weight.format().bits > 8) {
    throw TypeError("weight is ", weight.format().name, "; a layer takes codes of 8 bits or fewer");
  }
  if (granularity.tile_size || granularity.axis.value_or(axis) != axis) {
    throw ValueError("weight has ",
                     granularity.tile_size ? concat("tile_size ", *granularity.tile_size)
                                           : concat("axis ", *granularity.axis),
                     "; a layer takes one scale, or one for each output (axis=", axis, ")");
  }
  if (weight.has_float_zero_point()) {
    throw TypeError("weight has float zero points; a layer takes integer ones");
  }
  Tensor codes = weight.codes();
  if (weight.format().highest <= INT8_MAX) {
    codes = Tensor(DType::kInt8, codes.shape(), codes.data(), std::make_shared<Tensor>(codes));
  }
  return {codes, weight.shape()[axis], weight.scale(), weight.zero_point()};
}

int64_t largest_sum(int64_t depth, bool weights_have_zero_points) {
  return checked_mul(depth,
                     int64_t{UINT8_MAX} * (weights_have_zero_points ? UINT8_MAX : kCodeOffset));
}

Int8Matrix::Int8Matrix(const Context& context, const WeightView<int8_t>& weights,
                       const float* scales, const int32_t* zero_points)
    : depth_(weights.depth), scales_(scales, scales + weights.columns) {
  for (int64_t k = 0; k < depth_; k += kMaxInt8Depth) {
    WeightView<int8_t> chunk = weights;
    chunk.data += k * weights.depth_stride;
    chunk.depth = std::min(kMaxInt8Depth, depth_ - k);
    chunks_.push_back(pack_int8_panels(context, chunk));
  }
  if (zero_points != nullptr && std::count(zero_points, zero_points + columns(), 0) != columns()) {
    zero_points_.assign(zero_points, zero_points + columns());
    zero_points_.resize(round_up(columns(), kPanelColumns));
  }
}

int64_t CodeBlock::bytes_for(int64_t rows, int64_t depth) {
  return checked_mul(rows, row_stride(depth));
}

CodeBlock::CodeBlock(const Kernels& kernels, int64_t rows, int64_t depth, std::byte* memory)
    : kernels_(kernels), rows_(rows), depth_(depth), stride_(row_stride(depth)) {
  codes_ = own_codes_ = reinterpret_cast<uint8_t*>(
      memory != nullptr ? memory : thread_scratch(bytes_for(rows, depth)));
}

void CodeBlock::take_rows(const uint8_t* codes, int64_t stride) {
  if (depth_ % kDepthUnit == 0) {
    codes_ = codes;
    stride_ = stride;
    return;
  }
  for (int64_t index = 0; index < rows_; ++index) {
    std::memcpy(row(index), codes + index * stride, depth_);
  }
}

void CodeBlock::seal() {
  const int64_t padded_depth = round_up(depth_, kDepthUnit);
  for (int64_t index = 0; padded_depth != depth_ && index < rows_; ++index) {
    std::memset(row(index) + depth_, parameters_[index].zero_point, kSlack);
  }
  one_zero_point_ = std::all_of(
      parameters_.begin(), parameters_.begin() + rows_,
      [&](const RowQuantization& other) { return other.zero_point == parameters_[0].zero_point; });
}

int64_t CodeBlock::centred_sum(int64_t row) const {
  const uint8_t* codes = codes_ + row * stride_;
  return std::accumulate(codes, codes + depth_, -parameters_[row].zero_point * depth_);
}

Int8Product CodeBlock::product(const Int8Matrix& matrix, int64_t chunk, int64_t column,
                               int64_t columns, const SumFinish& finish) const {
  const Int8Panels& packed = matrix.chunks_[chunk];
  const int64_t k = chunk * kMaxInt8Depth;
  thread_local ReusedBuffer layout;
  const int64_t codes =
      round_up(rows_, kRowUnit) * std::ssize(packed.chain_limits) * 2 * kDepthUnit;
  return {
      .codes = codes_ + k,
      .code_stride = stride_,
      .row_parameters = parameters_.data(),
      .one_zero_point = one_zero_point_,
      .rows = rows_,
      .quads = packed.quads,
      .panels = packed.panels.data<int8_t>() + column * packed.quads * kQuad,
      .columns = columns,
      .column_sums = &packed.column_sums[column],
      .column_zero_points = nullptr,
      .row_sums = row_sums_.data(),
      .chain_limits = packed.chain_limits.data(),
      .scratch = layout.reserve(kLayoutBytesPerCode * codes + kLayoutExtraBytes),
      .finish = finish,
  };
}

void CodeBlock::multiply(const Int8Matrix& matrix, int64_t column, int64_t columns,
                         const ProductOutput& output) {
  if (matrix.chunks_.size() != 1 || matrix.largest_sum() > INT32_MAX || output.is_wide()) {
    for (int64_t done = 0; done < columns; done += kColumnUnit) {
      multiply_wide(matrix, column + done, std::min(kColumnUnit, columns - done),
                    output.from(0, done));
    }
    return;
  }
  Int8Product job = product(matrix, 0, column, columns, output.for_kernel(&matrix.scales_[column]));
  if (!matrix.zero_points_.empty()) {
    for (int64_t index = 0; !has_row_sums_ && index < rows_; ++index) {
      row_sums_[index] = static_cast<int32_t>(centred_sum(index));
    }
    has_row_sums_ = true;
    job.column_zero_points = &matrix.zero_points_[column];
  }
  kernels_.int8_product(job);
}

void CodeBlock::multiply_wide(const Int8Matrix& matrix, int64_t column, int64_t columns,
                              const ProductOutput& output) const {
  std::array<int64_t, kBlockRows * kColumnUnit> totals{};
  std::array<int32_t, kBlockRows * kColumnUnit> sums{};
  const SumFinish raw = ProductOutput(sums.data(), kColumnUnit).for_kernel(nullptr);
  for (int64_t chunk = 0; chunk < std::ssize(matrix.chunks_); ++chunk) {
    kernels_.int8_product(product(matrix, chunk, column, columns, raw));
    std::transform(sums.begin(), sums.begin() + rows_ * kColumnUnit, totals.begin(), totals.begin(),
                   std::plus<>());
  }
  for (int64_t index = 0; index < rows_; ++index) {
    const std::span<int64_t> own(&totals[index * kColumnUnit], columns);
    if (!matrix.zero_points_.empty()) {
      const int64_t code_sum = centred_sum(index);
      for (int64_t i = 0; i < columns; ++i) {
        own[i] -= matrix.zero_points_[column + i] * code_sum;
      }
    }
    output.from(index, 0).finish_row(kernels_, own, parameters_[index].scale,
                                     &matrix.scales_[column]);
  }
}

std::pair<int64_t, int64_t> ProductPart::columns_of(int64_t columns) const {
  const int64_t units = ceil_div(columns, kColumnUnit);
  const int64_t begin = units * part / parts * kColumnUnit;
  return {begin, std::max<int64_t>(
                     std::min(columns, units * (part + 1) / parts * kColumnUnit) - begin, 0)};
}

// Splitting columns repeats the work on the input, so it only evens out a small number of blocks.
// Blocks shrink only when there are more threads than that can fill.
void for_each_product_part(ThreadPool& pool, int64_t rows, int64_t depth, int64_t columns,
                           FunctionRef<void(const ProductPart&)> body) {
  if (rows == 0 || columns == 0) {
    return;
  }
  const int64_t threads = pool.threads();
  const int64_t wanted_blocks =
      std::max(ceil_div(rows, kBlockRows), std::min(threads / ceil_div(columns, kColumnUnit),
                                                    rows * depth * columns / kMinTaskProducts));
  const int64_t block_rows = round_up(ceil_div(rows, wanted_blocks), kRowUnit);
  const int64_t blocks = ceil_div(rows, block_rows);
  const int64_t even =
      blocks >= kBlocksThatBalance * threads ? 1 : threads / std::gcd(blocks, threads);
  const int64_t worthwhile =
      std::min(block_rows * depth * columns / kMinTaskProducts, ceil_div(columns, kColumnUnit));
  const int64_t parts = std::clamp<int64_t>(worthwhile, 1, even);
  pool.run(blocks * parts, [&](int64_t task) {
    const int64_t row = task / parts * block_rows;
    body({row, std::min(block_rows, rows - row), task % parts, parts});
  });
}

}  // namespace samebits
