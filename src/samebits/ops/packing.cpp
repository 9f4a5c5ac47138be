#include "samebits/ops/packing.h"

#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"

namespace samebits {

namespace {

constexpr int64_t kQuadBytes = kQuad * kPanelColumns;
// Codes reach 255, and 255 x 128 is the last such product that fits in int16.
constexpr int kLargestSafePair = 128;

struct PanelSpills {
  std::vector<SpilledPair> pairs;
  std::vector<uint8_t> columns;
};

// Training packs at every step, so this is written on the compiler's generic 16-byte vectors.
using Bytes = int8_t __attribute__((vector_size(16)));
using Words = int16_t __attribute__((vector_size(16)));
using UnsignedWords = uint16_t __attribute__((vector_size(16)));
using Doubles = int32_t __attribute__((vector_size(16)));
using UnsignedDoubles = uint32_t __attribute__((vector_size(16)));
using Halves = uint64_t __attribute__((vector_size(16)));
constexpr int64_t kVectorBytes = sizeof(Bytes);
// A step is this many weights of each column.
constexpr int64_t kStepDepth = kQuad * kQuadsPerStep;

template <typename Vector>
Vector load_vector(const int8_t* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

// The elements of one half of a and of b, in turn.
template <typename Vector, size_t Half>
Bytes interleave(Bytes a, Bytes b) {
  constexpr size_t kCount = sizeof(Vector) / sizeof(Vector{}[0]);
  return [=]<size_t... I>(std::index_sequence<I...>) {
    return reinterpret_cast<Bytes>(
        __builtin_shufflevector(reinterpret_cast<Vector>(a), reinterpret_cast<Vector>(b),
                                (Half * kCount / 2 + I / 2 + I % 2 * kCount)...));
  }
  (std::make_index_sequence<kCount>());
}

// Takes an element of Narrow from each of four vectors in turn, and writes four vectors.
template <typename Narrow, typename Wide>
[[gnu::flatten]] void interleave_four(const int8_t* from, int64_t from_stride, int8_t* to,
                                      int64_t to_stride) {
  const auto source = [=](int64_t index) { return load_vector<Bytes>(from + index * from_stride); };
  const auto put = [=](int64_t index, Bytes x) {
    std::memcpy(to + index * to_stride, &x, sizeof(x));
  };
  const Bytes first_low = interleave<Narrow, 0>(source(0), source(1));
  const Bytes first_high = interleave<Narrow, 1>(source(0), source(1));
  const Bytes second_low = interleave<Narrow, 0>(source(2), source(3));
  const Bytes second_high = interleave<Narrow, 1>(source(2), source(3));
  put(0, interleave<Wide, 0>(first_low, second_low));
  put(1, interleave<Wide, 1>(first_low, second_low));
  put(2, interleave<Wide, 0>(first_high, second_high));
  put(3, interleave<Wide, 1>(first_high, second_high));
}

// One step of one panel, from the corner of `weights`.
void fill_int8_step(const WeightView<int8_t>& weights, int8_t* to) {
  const bool is_whole = weights.depth >= kStepDepth && weights.columns >= kPanelColumns;
  if (is_whole && weights.column_stride == 1) {
    for (int64_t quad = 0; quad < kQuadsPerStep; ++quad) {
      interleave_four<Bytes, Words>(weights.data + quad * kQuad * weights.depth_stride,
                                    weights.depth_stride, to + quad * kQuadBytes, kVectorBytes);
    }
  } else if (is_whole && weights.depth_stride == 1) {
    for (int64_t column = 0; column < kPanelColumns; column += kVectorBytes / kQuad) {
      interleave_four<Doubles, Halves>(weights.data + column * weights.column_stride,
                                       weights.column_stride, to + column * kQuad, kQuadBytes);
    }
  } else {
    std::memset(to, 0, kQuadsPerStep * kQuadBytes);
    const WeightView<int8_t> own = weights;  // which no store of a byte can change
    for (int64_t k = 0; k < std::min(kStepDepth, own.depth); ++k) {
      int8_t* slot = to + k / kQuad * kQuadBytes + k % kQuad;
      for (int64_t column = 0; column < std::min(kPanelColumns, own.columns); ++column) {
        slot[column * kQuad] = own.at(k, column);
      }
    }
  }
}

// Fills the panels [begin, end), a few at a time so that they share the source's cache lines.
void fill_int8_panels(const WeightView<int8_t>& weights, int64_t begin, int64_t end, int64_t quads,
                      int8_t* panels) {
  const int64_t together = weights.column_stride == 1 ? kAlignment / kPanelColumns : 1;
  for (int64_t first = begin; first < end; first += together) {
    for (int64_t k = 0; k < weights.depth; k += kStepDepth) {
      for (int64_t panel = first; panel < std::min(end, first + together); ++panel) {
        const int64_t column = panel * kPanelColumns;
        fill_int8_step({weights.data + k * weights.depth_stride + column * weights.column_stride,
                        weights.depth - k, weights.columns - column, weights.depth_stride,
                        weights.column_stride},
                       panels + panel * quads * kQuadBytes + k * kPanelColumns);
      }
    }
  }
}

// Takes out the pairs that could saturate, if asked to, and sums each column.
PanelSpills spill_and_sum(int8_t* panel, int64_t quads, bool pairs_saturate, int32_t* offsets,
                          int32_t* sums) {
  constexpr int kVectors = kQuadBytes / kVectorBytes;
  const Words limit = pairs_saturate ? Words{} + kLargestSafePair : Words{} + INT16_MAX;
  PanelSpills spills;
  Doubles totals[kVectors] = {};
  std::array<int32_t, kPanelColumns> spilled{};
  for (int64_t quad = 0; quad < quads; ++quad) {
    int8_t* weights = panel + quad * kQuadBytes;
    Words flags{};
    Words flag = flags + 1;
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      const auto pairs = load_vector<UnsignedWords>(weights + vector * kVectorBytes);
      const Words sum =
          (reinterpret_cast<Words>(pairs << 8) >> 8) + (reinterpret_cast<Words>(pairs) >> 8);
      flags |= ((sum > limit) | (sum < -limit)) & flag;
      flag += flag;
      totals[vector] +=
          (reinterpret_cast<Doubles>(reinterpret_cast<UnsignedDoubles>(sum) << 16) >> 16) +
          (reinterpret_cast<Doubles>(sum) >> 16);
    }
    // Bit 16 * word + 4 * half + vector stands for that word of that half of that vector.
    const auto halves = reinterpret_cast<Halves>(flags);
    for (uint64_t bits = halves[0] | halves[1] << kVectors; bits != 0; bits &= bits - 1) {
      const int64_t bit = std::countr_zero(bits);
      const int64_t at = bit % kVectors * kVectorBytes + bit % 16 / kVectors * 8 + bit / 16 * 2;
      int8_t* two = weights + at;
      spills.pairs.push_back({{two[0], two[1]}, static_cast<uint16_t>(2 * quad + at % kQuad / 2)});
      spills.columns.push_back(static_cast<uint8_t>(at / kQuad));
      spilled[at / kQuad] += two[0] + two[1];
      std::memset(two, 0, 2);
    }
  }
  std::memcpy(sums, totals, sizeof(totals));
  for (int64_t column = 0; column < kPanelColumns; ++column) {
    offsets[column] = -kCodeOffset * (sums[column] - spilled[column]);
  }
  return spills;
}

// In cycles for a panel and a full block of rows, as measured on Zen 3.
bool is_cheaper_in_words(const std::vector<PanelSpills>& spills, int64_t depth) {
  constexpr int64_t kForAnySpills = 600;
  constexpr int64_t kForEachSpill = 10;
  constexpr int64_t kMoreForEachWord = 8;
  int64_t saved = 0;
  for (const PanelSpills& panel : spills) {
    saved += kForAnySpills + kForEachSpill * std::ssize(panel.pairs) - kMoreForEachWord * depth;
  }
  return saved > 0;
}

void widen_panels(const Context& context, const std::vector<PanelSpills>& spills, int64_t depth, Int8Panels& packed) {
  const int64_t pairs = ceil_div(depth, 2);
  packed.word_panels = Tensor(DType::kInt16, {std::ssize(spills), pairs, 2 * kPanelColumns});
  context.pool.for_ranges(std::ssize(spills), depth * kPanelColumns, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const int8_t* bytes = packed.panels.data<int8_t>() + panel * packed.quads * kQuadBytes;
      int16_t* words = packed.word_panels.data<int16_t>() + panel * pairs * 2 * kPanelColumns;
      const auto put = [=](int64_t pair, int64_t column, const int8_t* two) { std::copy_n(two, 2, words + 2 * (pair * kPanelColumns + column)); };
      for (int64_t pair = 0; pair < pairs; ++pair) {
        for (int64_t column = 0; column < kPanelColumns; ++column) {
          put(pair, column, bytes + pair / 2 * kQuadBytes + column * kQuad + pair % 2 * 2);
        }
      }
      for (size_t i = 0; i < spills[panel].pairs.size(); ++i) {
        put(spills[panel].pairs[i].pair, spills[panel].columns[i], spills[panel].pairs[i].weights);
      }
    }
  });
  packed.panels = {};
  std::transform(packed.column_sums.begin(), packed.column_sums.end(), packed.column_offsets.begin(), [](int32_t sum) { return -kCodeOffset * sum; });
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
    fill_int8_panels(weights, begin, end, packed.quads, packed.panels.data<int8_t>());
    for (int64_t panel = begin; panel < end; ++panel) {
      int8_t* to = packed.panels.data<int8_t>() + panel * panel_size;
      spills[panel] = spill_and_sum(to, packed.quads, context.kernels.pairs_saturate,
                                    &packed.column_offsets[panel * kPanelColumns],
                                    &packed.column_sums[panel * kPanelColumns]);
    }
  });
  if (context.kernels.pairs_saturate && is_cheaper_in_words(spills, weights.depth)) {
    widen_panels(context, spills, weights.depth, packed);
    return packed;
  }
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
