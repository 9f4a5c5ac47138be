// Packs a matrix of blocks. Its parameters stay in their two levels, so it stays about as small.
#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/base/slabs.h"
#include "samebits/formats/block_parts.h"
#include "samebits/ops/matmul/packed_weight.h"

namespace samebits {

namespace {

// From [rows][count] to one panel of [panels][count][kPanelColumns], padded with zeros.
template <typename T>
void write_lanes(const Tensor& rows, int64_t panel, T* all) {
  if (!rows) {
    return;
  }
  const int64_t count = rows.shape()[1];
  const int64_t lanes = rows.shape()[0];
  T* to = all + panel * count * kPanelColumns;
  for (int64_t lane = 0; lane < kPanelColumns; ++lane) {
    const T* from = rows.data<T>() + std::min(lane, lanes) * count;
    for (int64_t at = 0; at < count; ++at) {
      to[at * kPanelColumns + lane] = lane < lanes ? from[at] : 0;
    }
  }
}

}  // namespace

void PackedWeight::pack_blocks(ThreadPool& pool, const QTensor& matrix) {
  const Format& format = matrix.format();
  const Blocks& blocks = *format.blocks;
  if (input_ && *input_ != kGroupTiles) {
    throw ValueError("the weight is ", std::string(format.name),
                     ", whose input must be float, or symmetric in tiles of ", kGroupDepth);
  }
  takes_groups_ = input_.has_value();
  PackedMatrix& part =
      parts_.emplace_back(PackedMatrix{WeightKind::kCodes, format.bits, depth_, columns_, nullptr,
                                       format.group_size, depth_ / format.group_size});
  part.levels = format.levels;

  const int64_t panels = ceil_div(columns_, kPanelColumns);
  const int64_t halves = panels * kPanelColumns * (depth_ / blocks.size());
  const int64_t small = blocks.has_multipliers() ? panels * kPanelColumns * part.tiles : 0;
  BlockLayout layout;
  const auto data = layout.add<std::byte>(kernels_->packed_bytes(part));
  const auto scales = layout.add<uint16_t>(halves);
  const auto multipliers = layout.add<int8_t>(small);
  const auto minimums = layout.add<uint16_t>(blocks.has_minimum() ? halves : 0);
  const auto minimum_multipliers = layout.add<int8_t>(blocks.has_minimum() ? small : 0);
  bytes_ = layout.bytes();
  memory_ = allocate_weights(bytes_);
  part.data = data.in(memory_.get());
  part.half_scales = scales.in(memory_.get());
  part.multipliers = small > 0 ? multipliers.in(memory_.get()) : nullptr;
  if (blocks.has_minimum()) {
    part.half_minimums = minimums.in(memory_.get());
    part.minimum_multipliers = small > 0 ? minimum_multipliers.in(memory_.get()) : nullptr;
  }

  pool.for_ranges(panels, depth_ * kPanelColumns, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t first = panel * kPanelColumns;
      const int64_t rows = std::min(kPanelColumns, columns_ - first);
      const QTensor own = matrix.rows(first, rows);
      check_block_scales(own);
      const BlockParts parts(own);
      pack(first, {parts.codes.data(), depth_, rows, 1, depth_}, format);
      write_lanes(parts.scales, panel, part.half_scales);
      write_lanes(parts.multipliers, panel, part.multipliers);
      write_lanes(parts.minimums, panel, part.half_minimums);
      write_lanes(parts.minimum_multipliers, panel, part.minimum_multipliers);
    }
  });
}

}  // namespace samebits
