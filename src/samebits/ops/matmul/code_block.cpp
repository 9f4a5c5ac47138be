#include "samebits/ops/matmul/code_block.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"

namespace samebits {

namespace {

// An odd number of cache lines keeps the rows out of each other's cache sets.
int64_t row_stride(int64_t depth) {
  return (ceil_div(depth + CodeBlock::kSlack, kAlignment) | 1) * kAlignment;
}

}  // namespace

int64_t CodeBlock::bytes_for(int64_t rows, int64_t depth) {
  return checked_mul(rows, row_stride(depth));
}

CodeBlock::CodeBlock(int64_t rows, int64_t depth, std::byte* memory)
    : rows_(rows), depth_(depth), stride_(row_stride(depth)) {
  codes_ = own_codes_ = reinterpret_cast<uint8_t*>(
      memory != nullptr ? memory : thread_scratch(bytes_for(rows, depth)));
}

void CodeBlock::take_rows(const uint8_t* codes, int64_t stride) {
  if (depth_ % kInt8Step == 0) {
    codes_ = codes;
    stride_ = stride;
    return;
  }
  // Whole steps need no call. They read into the next row, which the last does not have.
  const int64_t by_steps =
      stride >= kInt8Step && depth_ < 4 * kInt8Step ? std::max<int64_t>(rows_ - 1, 0) : 0;
  for (int64_t k = 0; k < depth_; k += kInt8Step) {
    for (int64_t index = 0; index < by_steps; ++index) {
      std::memcpy(row(index) + k, codes + index * stride + k, kInt8Step);
    }
  }
  for (int64_t index = by_steps; index < rows_; ++index) {
    std::memcpy(row(index), codes + index * stride, depth_);
  }
}

void CodeBlock::pad_rows() {
  const int64_t padded_depth = round_up(depth_, kInt8Step);
  for (int64_t index = 0; padded_depth != depth_ && index < rows_; ++index) {
    std::memset(row(index) + depth_, parameters_[index].zero_point, kSlack);
  }
}

void CodeBlock::seal(RowQuantization shared) {
  parameters_.fill(shared);
  pad_rows();
  one_zero_point_ = true;
}

void CodeBlock::seal() {
  pad_rows();
  one_zero_point_ = std::all_of(
      parameters_.begin(), parameters_.begin() + rows_,
      [&](const RowQuantization& other) { return other.zero_point == parameters_[0].zero_point; });
}

int64_t CodeBlock::centred_sum(int64_t row) const {
  const uint8_t* codes = codes_ + row * stride_;
  return std::accumulate(codes, codes + depth_, -parameters_[row].zero_point * depth_);
}

void CodeBlock::multiply(const Kernels& kernels, int64_t k, const PackedMatrix& weights,
                         int64_t column, int64_t columns, const SumFinish& finish) {
  if (weights.zero_points != nullptr && !has_row_sums_) {
    for (int64_t index = 0; index < rows_; ++index) {
      row_sums_[index] = static_cast<int32_t>(centred_sum(index));
    }
    has_row_sums_ = true;
  }
  thread_local ReusedBuffer scratch;
  const auto product =
      weights.kind == WeightKind::kInt8 ? kernels.int8_product : kernels.trellis_product;
  product({codes_ + k, stride_, parameters_.data(), one_zero_point_, rows_, row_sums_.data(),
           weights, column, columns, scratch.reserve(kernels.scratch_bytes(weights, rows_)),
           finish});
}

}  // namespace samebits
