#include "samebits/ops/matmul/packed_weight.h"

#include "samebits/base/checked.h"
#include "samebits/ops/quantize.h"
#include "samebits/ops/strided.h"

namespace samebits {

PackedWeight::PackedWeight(const Context& context, const QTensor& matrix, int output_axis,
                           std::optional<InputTiles> input)
    : kernels_(&context.kernels),
      depth_(matrix.shape()[1 - output_axis]),
      columns_(matrix.shape()[output_axis]),
      input_(input),
      tile_size_(input && input->tile_size > 0 ? std::min(input->tile_size, depth_) : depth_),
      block_(matrix.granularity().tile_size.value_or(std::max<int64_t>(depth_, 1))) {
  if (!input) {
    const Tensor values = dequantize(context, matrix);
    float_panels_ = pack_float_panels(
        context, {values.data<float>(), depth_, columns_, output_axis == 0 ? 1 : columns_,
                  output_axis == 0 ? depth_ : 1});
    return;
  }
  const Format& format = matrix.format();
  codes_ = Tensor(format.unpacked, {columns_, depth_});
  transpose(context.pool, matrix.codes(), {output_axis, 1 - output_axis}, codes_);
  const int32_t shift = format.is_signed() ? 0 : 1 << (format.bits - 1);
  codes_ = Tensor(DType::kInt8, codes_.shape(), codes_.data(), codes_.owner());
  std::for_each_n(codes_.data<uint8_t>(), shift != 0 ? codes_.count() : 0,
                  [=](uint8_t& code) { code -= shift; });
  const int64_t blocks = std::max<int64_t>(ceil_div(depth_, block_), 1);
  scales_ = Tensor(DType::kFloat32, {columns_, blocks});
  zero_points_ = Tensor(DType::kInt8, {columns_, blocks});
  for (int64_t i = 0; i < scales_.count(); ++i) {
    const int64_t groups = matrix.grouping().groups();
    scales_.data<float>()[i] = groups > 0 ? matrix.scale_of(i % groups) : 1;
    zero_points_.data<int8_t>()[i] =
        static_cast<int8_t>(groups > 0 ? matrix.zero_point_of(i % groups) - shift : 0);
  }
  if (format.bits == 4 && *input == InputTiles{kInt4Group} && depth_ % kInt4Group == 0 &&
      depth_ > 0 && columns_ > 0) {
    Tensor nibbles(DType::kInt8, {codes_.count() / 2});
    pack_codes(codes_.data<uint8_t>(), codes_.count(), 4, nibbles.data<uint8_t>());
    int4_.emplace(context, TiledWeights{nibbles, depth_, block_, scales_, zero_points_});
    return;
  }
  std::vector<float> scales(columns_);
  std::vector<int32_t> zero_points(columns_);
  for (int64_t k = 0; k < depth_ || int8_.empty(); k += tile_size_) {
    for (int64_t row = 0; row < columns_; ++row) {
      scales[row] = scales_.data<float>()[row * blocks + k / block_];
      zero_points[row] = static_cast<int32_t>(zero_points_.integer_at(row * blocks + k / block_));
    }
    int8_.emplace_back(context,
                       WeightView<int8_t>{codes_.data<int8_t>() + k,
                                          std::min(tile_size_, depth_ - k), columns_, 1, depth_},
                       scales.data(), zero_points.data());
  }
}

bool PackedWeight::shares_input_with(const PackedWeight& other) const {
  return depth_ == other.depth_ && input_ == other.input_ && takes_groups() == other.takes_groups();
}

void PackedWeight::read_row(int64_t output, float* to) const {
  if (input_) {
    TiledWeights{codes_, depth_, block_, scales_, zero_points_}.dequantize_row(*kernels_, output,
                                                                               to);
    return;
  }
  const float* panel =
      float_panels_.data<float>() + output / kPanelColumns * kPanelColumns * depth_;
  for (int64_t k = 0; k < depth_; ++k) {
    to[k] = panel[k * kPanelColumns + output % kPanelColumns];
  }
}

void PackedWeight::multiply(StridedRows input, int64_t rows, int64_t column, int64_t columns,
                            const Epilogue& output) const {
  kernels_->float_product({input.data, input.stride, rows, depth_,
                           float_panels_.data<float>() + column * depth_, columns, output});
}

void PackedWeight::multiply(const GroupBlock& block, int64_t column, int64_t columns,
                            const Epilogue& output) const {
  int4_.value().multiply(block, column, columns, output);
}

void PackedWeight::multiply(CodeBlock& block, int64_t tile, int64_t column, int64_t columns,
                            const ProductOutput& output) const {
  block.multiply(int8_.at(tile), column, columns, output);
}

}  // namespace samebits
