#include "samebits/ops/matmul/packing.h"

#include <cstring>
#include <mutex>
#include <utility>

#include "samebits/base/checked.h"
#include "samebits/base/memory.h"
#include "samebits/base/slabs.h"

namespace samebits {

namespace {

constexpr int64_t kQuadBytes = kQuad * kPanelColumns;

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

void fill_int8_panels(const WeightView<int8_t>& weights, int64_t begin, int64_t end, int64_t quads,
                      int8_t* panels) {
  for (int64_t k = 0; k < weights.depth; k += kStepDepth) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t column = panel * kPanelColumns;
      fill_int8_step({weights.data + k * weights.depth_stride + column * weights.column_stride,
                      weights.depth - k, weights.columns - column, weights.depth_stride,
                      weights.column_stride},
                     panels + panel * quads * kQuadBytes + k * kPanelColumns);
    }
  }
}

void sum_columns(const int8_t* panel, int64_t quads, int32_t* sums) {
  constexpr int kVectors = kQuadBytes / kVectorBytes;
  Doubles totals[kVectors] = {};
  for (int64_t quad = 0; quad < quads; quad += kQuadsPerStep) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      Words sum{};
#pragma GCC unroll 4
      for (int64_t i = quad; i < quad + kQuadsPerStep; ++i) {
        const auto pairs =
            load_vector<UnsignedWords>(panel + i * kQuadBytes + vector * kVectorBytes);
        sum += (reinterpret_cast<Words>(pairs << 8) >> 8) + (reinterpret_cast<Words>(pairs) >> 8);
      }
      totals[vector] +=
          (reinterpret_cast<Doubles>(reinterpret_cast<UnsignedDoubles>(sum) << 16) >> 16) +
          (reinterpret_cast<Doubles>(sum) >> 16);
    }
  }
  std::memcpy(sums, totals, sizeof(totals));
}

ChainLimits lowest(const ChainLimits& a, const ChainLimits& b) {
  return {std::min(a.chunk, b.chunk),
          {std::min(a.steps[0], b.steps[0]), std::min(a.steps[1], b.steps[1])}};
}

}  // namespace

Tensor weight_tensor(DType dtype, const Shape& shape) {
  const std::shared_ptr<std::byte> block = allocate_weights(bytes_of(dtype, shape));
  return {dtype, shape, block.get(), block};
}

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
  Tensor panels = weight_tensor(DType::kFloat32, {count, panel_size});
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
  packed.panels = weight_tensor(DType::kInt8, {count, panel_size});
  packed.column_sums.resize(count * kPanelColumns);
  const auto offset_panel = context.kernels.offset_panel;
  const int64_t chunks = offset_panel != nullptr ? ceil_div(packed.quads, 2 * kQuadsPerStep) : 0;
  packed.chain_limits.assign(chunks, kWidestChainLimits);
  std::mutex mutex;
  context.pool.for_ranges(count, panel_size, [&](int64_t begin, int64_t end) {
    std::vector<ChainLimits> limits(chunks, kWidestChainLimits);
    // A few panels at a time share the source's cache lines.
    const int64_t together = weights.column_stride == 1 ? kAlignment / kPanelColumns : 1;
    for (int64_t first = begin; first < end; first += together) {
      const int64_t last = std::min(end, first + together);
      fill_int8_panels(weights, first, last, packed.quads, packed.panels.data<int8_t>());
      for (int64_t panel = first; panel < last; ++panel) {
        int8_t* own = packed.panels.data<int8_t>() + panel * panel_size;
        sum_columns(own, packed.quads, &packed.column_sums[panel * kPanelColumns]);
        if (offset_panel != nullptr) {
          offset_panel(own, packed.quads, limits.data());
        }
      }
    }
    const std::lock_guard lock(mutex);
    std::transform(limits.begin(), limits.end(), packed.chain_limits.begin(),
                   packed.chain_limits.begin(), lowest);
  });
  return packed;
}

}  // namespace samebits
