// Writes the layout of panels.h. A backend's int8 product comes before this header, and says what
// else its kInt8 panels need: kStoredFlip, kStoredDepth, int8_notes_bytes, note_int8_panel,
// finish_packing and int8_scratch_bytes.
#pragma once
#include <utility>

#include "samebits/kernels/matmul/weight_reader.h"
#include "samebits/simd/bundle.h"

namespace samebits::SAMEBITS_ISA {

// Training packs at every step, so transposing is written on the compiler's generic vectors.
template <typename T>
struct Generic {
  using Vector [[gnu::vector_size(16)]] = T;
};
using Bytes = Generic<int8_t>::Vector;
inline constexpr int64_t kVectorBytes = sizeof(Bytes);

// The elements of one half of a and of b, in turn.
template <typename T, int Half>
Bytes interleave(Bytes a, Bytes b) {
  constexpr int kCount = kVectorBytes / sizeof(T);
  using Vector = typename Generic<T>::Vector;
  return [=]<int... I>(std::integer_sequence<int, I...>) {
    return reinterpret_cast<Bytes>(
        __builtin_shufflevector(reinterpret_cast<Vector>(a), reinterpret_cast<Vector>(b),
                                (Half * kCount / 2 + I / 2 + I % 2 * kCount)...));
  }
  (std::make_integer_sequence<int, kCount>());
}

// Takes an element of Narrow from each of four vectors in turn, and writes four vectors.
template <typename Narrow, typename Wide>
[[gnu::flatten]] void interleave_four(const int8_t* from, int64_t from_stride, int8_t flip,
                                      int8_t* to, int64_t to_stride) {
  const auto source = [=](int64_t index) {
    Bytes bytes;
    __builtin_memcpy(&bytes, from + index * from_stride, sizeof(bytes));
    return bytes ^ flip;
  };
  const auto put = [=](int64_t index, Bytes x) {
    __builtin_memcpy(to + index * to_stride, &x, sizeof(x));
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

// Writes the quads of one step of one panel, which starts at weight k of `column`. Each code has
// `flip` applied by exclusive or, and padding is 0.
inline void fill_step(const WeightView<void> source, int64_t k, int64_t column, int8_t flip,
                      int8_t* to) {
  const auto [data, depth, columns, depth_stride, column_stride] = source;
  const int64_t corner = k * depth_stride + column * column_stride;
  const auto* codes = static_cast<const int8_t*>(data);
  const bool is_whole = depth - k >= kInt8Step && columns - column >= kPanelColumns;
  if (is_whole && column_stride == 1) {
    for (int64_t quad = 0; quad < kQuadsPerStep; ++quad) {
      interleave_four<int8_t, int16_t>(codes + corner + quad * kQuad * depth_stride, depth_stride,
                                       flip, to + quad * kQuadBytes, kVectorBytes);
    }
  } else if (is_whole && depth_stride == 1) {
    for (int64_t lane = 0; lane < kPanelColumns; lane += kVectorBytes / kQuad) {
      interleave_four<int32_t, int64_t>(codes + corner + lane * column_stride, column_stride, flip,
                                        to + lane * kQuad, kQuadBytes);
    }
  } else {
    __builtin_memset(to, 0, kQuadsPerStep * kQuadBytes);
    for (int64_t i = 0; i < smaller(kInt8Step, depth - k); ++i) {
      for (int64_t lane = 0; lane < smaller(kPanelColumns, columns - column); ++lane) {
        to[i / kQuad * kQuadBytes + lane * kQuad + i % kQuad] =
            static_cast<int8_t>(codes[corner + i * depth_stride + lane * column_stride] ^ flip);
      }
    }
  }
}

// Sums the columns of a kInt8 panel whose quads are written, and hands it to the backend.
inline void finish_int8_panel(const PackedMatrix& matrix, int64_t panel) {
  const int32_t* quads = panel_of<int32_t>(matrix, panel);
  const I32 even_bytes = splat(0x00FF00FF);
  I32 sums = splat(static_cast<int32_t>(-kCodeOffset * kQuad * quads_of(matrix)));
  for (int64_t step = quads_of(matrix) / kQuadsPerStep; step > 0; --step) {
    I32 halves = splat(0);
#pragma GCC unroll 4
    for (int64_t quad = 0; quad < kQuadsPerStep; ++quad, quads += kLanes) {
      const I32 codes = load(quads) ^ splat_byte(kCodeOffset);
      halves = halves + (codes & even_bytes) + (shift_right(codes, splat(8)) & even_bytes);
    }
    sums = sums + (halves & splat(0xFFFF)) + shift_right(halves, splat(16));
  }
  store(column_sums_of(matrix) + panel * kLanes, sums);
  note_int8_panel(matrix, panel);
}

inline void pack_int8(const PackedMatrix& matrix, int64_t first_panel, WeightView<void> source,
                      int8_t flip) {
  // A few panels at a time share the source's cache lines.
  const int64_t together = source.column_stride == 1 ? 4 : 1;
  const int64_t count = vectors_for(source.columns);
  const int64_t stride = panel_bytes(matrix);
  auto* panels = panel_of<int8_t>(matrix, first_panel);
  const auto* codes = static_cast<const int8_t*>(source.data);
  for (int64_t first = 0; first < count; first += together) {
    const int64_t end = smaller(count, first + together);
    for (int64_t k = 0; k < source.depth; k += kInt8Step) {
      // The source's rows lie too far apart for the CPU to fetch the next step's by itself.
      for (int64_t row = k + kInt8Step;
           together > 1 && row < smaller(source.depth, k + 2 * kInt8Step); ++row) {
        __builtin_prefetch(codes + row * source.depth_stride +
                           smaller(end * kLanes, source.columns) - 1);
      }
      for (int64_t panel = first; panel < end; ++panel) {
        fill_step(source, k, panel * kLanes, flip, panels + panel * stride + k * kLanes);
      }
    }
    for (int64_t panel = first; panel < end; ++panel) {
      finish_int8_panel(matrix, first_panel + panel);
    }
  }
}

// One panel of kCodes, from the source's `column` on.
inline void pack_planes(WeightView<void> source, int64_t column, int8_t flip,
                        const PackedMatrix& matrix, int64_t panel) {
  const int bits = matrix.bits;
  for (int64_t k = 0; k < source.depth; k += kGroupDepth) {
    int32_t* to = group_words(matrix, panel, k / kGroupDepth);
    alignas(64) int32_t quads[kGroupQuads][kLanes];
    fill_step(source, k, column, flip, reinterpret_cast<int8_t*>(quads[0]));
    fill_step(source, k + kInt8Step, column, flip, reinterpret_cast<int8_t*>(quads[kQuadsPerStep]));
    for (int width = 8; width > 0; width /= 2) {
      for (int vector = 0; vector < (bits & width); ++vector, to += kLanes) {
        I32 plane = splat(0);
        for (int quad = vector; quad < kGroupQuads; quad += width) {
          const I32 codes = load(quads[quad]) ^ splat_byte(1U << (bits - 1));
          const I32 field =
              shift_right(codes, splat(bits & -(2 * width))) & splat_byte((1U << width) - 1);
          plane = plane | field * splat(1 << (quad - vector));
        }
        store(to, plane);
      }
    }
  }
}

// One panel of floats, from the source's `column` on.
template <typename T>
void pack_floats(const WeightView<void> source, int64_t column, T* to) {
  const T* from = static_cast<const T*>(source.data) + column * source.column_stride;
  const int64_t width = smaller(kPanelColumns, source.columns - column);
  for (int64_t k = 0; k < source.depth; ++k, from += source.depth_stride, to += kLanes) {
    if (width == kPanelColumns && source.column_stride == 1) {
      __builtin_memcpy(to, from, kLanes * sizeof(T));
      continue;
    }
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      to[lane] = lane < width ? from[lane * source.column_stride] : 0;
    }
  }
}

inline int64_t packed_bytes(const PackedMatrix& matrix) {
  return panel_offset(matrix, vectors_for(matrix.columns)) +
         (matrix.kind == WeightKind::kInt8 ? int8_notes_bytes(matrix) : 0);
}

inline void pack(const PackedMatrix& matrix, int64_t column, WeightView<void> source,
                 bool is_signed) {
  // Flipping an unsigned code's top bit moves it into the signed format's range.
  const auto flip = static_cast<int8_t>(is_signed ? 0 : 1U << (matrix.bits - 1));
  if (matrix.kind == WeightKind::kInt8) {
    return pack_int8(matrix, column / kLanes, source, flip);
  }
  for (int64_t done = 0; done < source.columns; done += kLanes) {
    const int64_t panel = (column + done) / kLanes;
    if (matrix.kind == WeightKind::kCodes) {
      pack_planes(source, done, flip, matrix, panel);
    } else if (matrix.kind == WeightKind::kFloat32) {
      pack_floats(source, done, panel_of<float>(matrix, panel));
    } else {
      pack_floats(source, done, panel_of<uint16_t>(matrix, panel));
    }
  }
}

// The padding of the last step gets arbitrary weights, which meet codes at their zero point.
[[gnu::flatten]] inline void expand_codes(const PackedMatrix& from, int64_t k, int64_t column,
                                          const PackedMatrix& to) {
  // Adding this makes a stored code or zero point the uint8 one of the same meaning.
  const int32_t offset = kCodeOffset - (1 << (integer_bits(from) - 1));
  const F32 step = splat(from.levels != nullptr ? from.levels->step : 1);
  const auto skipped_bits = static_cast<int32_t>(k % kQuad * 8);
  for (int64_t panel = 0; panel < vectors_for(to.columns); ++panel) {
    QuadReader quads(from, column / kLanes + panel, from.levels);
    auto* own = panel_of<int32_t>(to, panel);
    for (int64_t quad = k / kQuad, end = quad + quads_of(to); quad < end; ++quad, own += kLanes) {
      I32 codes = quads(quad);
      if (skipped_bits != 0) {
        codes = shift_right(codes, splat(skipped_bits)) |
                quads(quad + 1) * splat(1 << (32 - skipped_bits));
      }
      store(own, (codes + splat_byte(offset)) ^ splat_byte(kCodeOffset));
    }
    finish_int8_panel(to, panel);
    const int64_t at = ((column / kLanes + panel) * from.tiles + k / from.tile_size) * kLanes;
    store(to.scales + panel * kLanes, load_scales(from, at) * step);
    if (from.zero_points != nullptr) {
      store(to.zero_points + panel * kLanes, load(from.zero_points + at) + splat(offset));
    }
  }
  finish_packing(to);
}

[[gnu::flatten]] inline void read_column(const PackedMatrix& matrix, int64_t column,
                                         float* output) {
  const int64_t lane = column % kLanes;
  if (matrix.kind != WeightKind::kInt8) {
    return for_each_weight(matrix, column / kLanes, [=](int64_t k, F32 weights) {
      alignas(64) float lanes[kLanes];
      store(lanes, weights);
      output[k] = lanes[lane];
    });
  }
  const uint8_t* codes = panel_of<uint8_t>(matrix, column / kLanes) + lane * kStoredDepth;
  const int32_t zero = matrix.zero_points != nullptr ? matrix.zero_points[column] : kCodeOffset;
  const float scale = matrix.scales[column];
  for (int64_t k = 0; k < matrix.depth; ++k) {
    const int32_t code = codes[k / kStoredDepth * kStoredDepth * kLanes + k % kStoredDepth] ^
                         kStoredFlip ^ kCodeOffset;
    output[k] = static_cast<float>(code - zero) * scale;
  }
}

inline int64_t scratch_bytes(const PackedMatrix& matrix, int64_t rows) {
  if (matrix.kind == WeightKind::kInt8) {
    return int8_scratch_bytes(matrix, rows);
  }
  if (is_trellis(matrix)) {
    return (matrix.depth + 2 * kQuadBytes) * larger(rows, int64_t{kBundleLanes} * 4);
  }
  return matrix.kind == WeightKind::kFloat32 ? 0 : matrix.depth * kBundleLanes * 4;
}

}  // namespace samebits::SAMEBITS_ISA
