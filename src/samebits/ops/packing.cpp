#include "samebits/ops/packing.h"

#include <cstdlib>
#include <cstring>

#include "samebits/base/checked.h"

namespace samebits {

namespace {

constexpr int64_t kQuadBytes = kQuad * kPanelColumns;
// Codes reach 255, and 255 x 128 is the last such product that fits in int16.
constexpr int kLargestSafePair = 128;

struct PanelSpills {
  std::vector<SpilledPair> pairs;
  std::vector<uint8_t> columns;
};

void fill_int8_panel(const WeightView<int8_t> weights, int64_t panel, int64_t quads, int8_t* to) {
  const int64_t first = panel * kPanelColumns;
  const int64_t width = std::min(kPanelColumns, weights.columns - first);
  std::memset(to, 0, quads * kQuadBytes);
  for (int64_t k = 0; k < weights.depth; ++k) {
    int8_t* slot = to + k / kQuad * kQuadBytes + k % kQuad;
    for (int64_t column = 0; column < width; ++column) {
      slot[column * kQuad] = weights.at(k, first + column);
    }
  }
}

// Takes out the pairs that could saturate, if asked to, and sums each column.
PanelSpills spill_and_sum(int8_t* panel, int64_t quads, bool pairs_saturate, int32_t* offsets,
                          int32_t* sums) {
  const int limit = pairs_saturate ? kLargestSafePair : INT32_MAX;
  PanelSpills spills;
  for (int64_t pair = 0; pair < 2 * quads; ++pair) {
    for (int64_t column = 0; column < kPanelColumns; ++column) {
      int8_t* two = panel + pair / 2 * kQuadBytes + column * kQuad + pair % 2 * 2;
      const int sum = two[0] + two[1];
      sums[column] += sum;
      if (std::abs(sum) > limit) {
        spills.pairs.push_back({{two[0], two[1]}, static_cast<uint16_t>(pair)});
        spills.columns.push_back(static_cast<uint8_t>(column));
        std::memset(two, 0, 2);
      } else {
        offsets[column] -= kCodeOffset * sum;
      }
    }
  }
  return spills;
}

}  // namespace

void pack_float_panel(const WeightView<float>& weights, int64_t panel, float* to) {
  const int64_t first = panel * kPanelColumns;
  const int64_t width = std::min(kPanelColumns, weights.columns - first);
  for (int64_t k = 0; k < weights.depth; ++k, to += kPanelColumns) {
    if (width == kPanelColumns && weights.column_stride == 1) {
      std::memcpy(to, weights.data + k * weights.depth_stride + first,
                  kPanelColumns * sizeof(float));
      continue;
    }
    for (int64_t column = 0; column < kPanelColumns; ++column) {
      to[column] = column < width ? weights.at(k, first + column) : 0;
    }
  }
}

Tensor pack_float_panels(const Context& context, const WeightView<float>& weights) {
  const int64_t count = ceil_div(weights.columns, kPanelColumns);
  const int64_t panel_size = weights.depth * kPanelColumns;
  Tensor panels(DType::kFloat32, {count, panel_size});
  context.pool.for_ranges(count, panel_size, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      pack_float_panel(weights, panel, panels.data<float>() + panel * panel_size);
    }
  });
  return panels;
}

Int8Panels pack_int8_panels(const Context& context, const WeightView<int8_t>& weights) {
  const int64_t count = ceil_div(weights.columns, kPanelColumns);
  Int8Panels packed;
  packed.quads = round_up(ceil_div(weights.depth, kQuad), kQuadsPerStep);
  const int64_t panel_size = packed.quads * kQuadBytes;
  packed.panels = Tensor(DType::kInt8, {count, panel_size});
  packed.column_offsets.resize(count * kPanelColumns);
  packed.column_sums.resize(count * kPanelColumns);
  std::vector<PanelSpills> spills(count);
  context.pool.for_ranges(count, panel_size, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      int8_t* to = packed.panels.data<int8_t>() + panel * panel_size;
      fill_int8_panel(weights, panel, packed.quads, to);
      spills[panel] = spill_and_sum(to, packed.quads, context.kernels.pairs_saturate,
                                    &packed.column_offsets[panel * kPanelColumns],
                                    &packed.column_sums[panel * kPanelColumns]);
    }
  });
  packed.spill_starts.push_back(0);
  for (const PanelSpills& panel : spills) {
    packed.spills.insert(packed.spills.end(), panel.pairs.begin(), panel.pairs.end());
    packed.spill_columns.insert(packed.spill_columns.end(), panel.columns.begin(),
                                panel.columns.end());
    packed.spill_starts.push_back(std::ssize(packed.spills));
  }
  return packed;
}

}  // namespace samebits
