// Quantize and dequantize, each defined once, and the ranges that scales are made from.
#pragma once
#include "samebits/kernels/kernels.h"
#include "samebits/simd/bundle.h"

namespace samebits::SAMEBITS_ISA {

// How many floats ahead a long run is fetched; the hardware alone stops at each page's end.
inline constexpr int64_t kFloatsAhead = 1024;

// clamp(rne(x * inverse) + zero_point). The bounds are integers, so clamping may come first.
inline I32 quantize_lanes(F32 x, F32 inverse, F32 zero_point, F32 lowest, F32 highest) {
  return to_int(clamp(x * inverse, lowest - zero_point, highest - zero_point)) + to_int(zero_point);
}

// The last step of every integer operator, on every backend: a sum is quantized like any float,
// with its multiplier as the inverse scale.
struct Requantize {
  explicit Requantize(const CodeRange& range)
      : zero_point(splat(range.zero_point)),
        lowest(splat(range.lowest)),
        highest(splat(range.highest)),
        zero_code(static_cast<uint8_t>(range.zero_point)),
        lowest_code(static_cast<uint8_t>(range.lowest)) {}

  I32 operator()(F32 sum, F32 multiplier) const {
    return quantize_lanes(sum, multiplier, zero_point, lowest, highest);
  }

  // Narrowing is the dearest step, so two vectors share it; see quantize_pairs.
  void store_pair(F32 first, F32 second, F32 multiplier, uint8_t* codes) const {
    const F32 shift = splat(float{kCodeOffset});
    const auto centred = [&](F32 sum) {
      return quantize_lanes(sum, multiplier, zero_point - shift, lowest - shift, highest - shift);
    };
    store_bytes(codes, centred(first), centred(second), kCodeOffset);
  }

  // A bundle is narrowed by saturating, which does the lower half of the clamp. NaN converts to
  // the smallest integer, so it still ends as `lowest`.
  template <typename Floats, typename Multipliers>
  I32 narrowed(const Floats& sums, const Multipliers& multipliers) const {
    return narrow_bundle(to_int(min(highest - zero_point, sums * multipliers)).parts, zero_code,
                         lowest_code);
  }
  template <typename Floats, typename Multipliers>
  void store_bundle(const Floats& sums, const Multipliers& multipliers, uint8_t* codes) const {
    store_narrowed<sizeof(Floats) / sizeof(F32)>(codes, narrowed(sums, multipliers));
  }

  // `sum_at(position)` gives the floats of a run of `count`.
  template <typename SumAt>
  void store_run(int64_t count, F32 multiplier, uint8_t* codes, SumAt sum_at) const {
    int64_t done = 0;
    if constexpr (kBundleVectors > 1) {
      for (; done + kBundleLanes <= count; done += kBundleLanes) {
        store_bundle(sum_at(WholeBundle{done}), multiplier, codes + done);
      }
    }
    for (constexpr int64_t kPair = int64_t{2} * kLanes; done + kPair <= count; done += kPair) {
      store_pair(sum_at(WholeVector{done}), sum_at(WholeVector{done + kLanes}), multiplier,
                 codes + done);
    }
    for (; done < count; done += kLanes) {
      const PartVector at{done, smaller(kLanes, count - done)};
      at.write(codes, (*this)(sum_at(at), multiplier));
    }
  }

  F32 zero_point;
  F32 lowest;
  F32 highest;
  uint8_t zero_code;
  uint8_t lowest_code;
};

// Narrowing is the dearest step, so byte codes with one scale go two vectors at a time. They are
// moved into int8's range, where packing cannot clip them. Returns how many elements were done.
inline int64_t quantize_pairs(const QuantizeRun& run) {
  const uint8_t offset = run.type == CodeType::kUInt8 ? kCodeOffset : 0;
  const F32 shift = splat(static_cast<float>(offset));
  const F32 inverse = splat(*run.affine.scale);
  const F32 zero_point = splat(*run.affine.zero_point) - shift;
  const F32 lowest = splat(run.lowest) - shift;
  const F32 highest = splat(run.highest) - shift;
  const float* input = run.input;
  auto* codes = static_cast<uint8_t*>(run.codes);
  const auto convert = [&](int64_t at) {
    __builtin_prefetch(input + at + kFloatsAhead);
    return quantize_lanes(nan_to_zero(load(input + at)), inverse, zero_point, lowest, highest);
  };
  constexpr int64_t kPair = int64_t{2} * kLanes;
  const int64_t end = run.count / kPair * kPair;
  for (int64_t at = 0; at < end; at += kPair) {
    store_bytes(codes + at, convert(at), convert(at + kLanes), offset);
  }
  return end;
}

// Calls body(position, scale, zero_point) for each vector of a run.
template <typename Body>
void for_each_affine(int64_t count, const Affine affine, Body body) {
  if (affine.per_element) {
    for_each_vector(count,
                    [&](auto at) { body(at, at.read(affine.scale), at.read(affine.zero_point)); });
    return;
  }
  const F32 scale = splat(*affine.scale);
  const F32 zero_point = splat(*affine.zero_point);
  for_each_vector(count, [&](auto at) { body(at, scale, zero_point); });
}

template <typename Code>
[[gnu::flatten]] void quantize_to(const QuantizeRun run, Code* codes) {
  const F32 lowest = splat(run.lowest);
  const F32 highest = splat(run.highest);
  if (run.zero_before_round) {
    for_each_affine(run.count, run.affine, [&](auto at, F32 inverse, F32 zero_point) {
      at.write(codes, to_int(clamp(nan_to_zero(at.read(run.input)) * inverse + zero_point, lowest,
                                   highest)));
    });
    return;
  }
  for_each_affine(run.count, run.affine, [&](auto at, F32 inverse, F32 zero_point) {
    at.write(codes,
             quantize_lanes(nan_to_zero(at.read(run.input)), inverse, zero_point, lowest, highest));
  });
}

[[gnu::flatten]] inline void quantize(const QuantizeRun& run) {
  if (run.type == CodeType::kInt8 || run.type == CodeType::kUInt8) {
    const int64_t done = run.affine.per_element || run.zero_before_round ? 0 : quantize_pairs(run);
    QuantizeRun rest = run;
    rest.input += done;
    rest.count -= done;
    quantize_to(rest, static_cast<uint8_t*>(run.codes) + done);
  } else {
    quantize_to(run, static_cast<uint16_t*>(run.codes));
  }
}

template <typename Code>
[[gnu::flatten]] void dequantize_from(const void* codes, int64_t count, const Affine& affine,
                                      float* output) {
  for_each_affine(count, affine, [&](auto at, F32 scale, F32 zero_point) {
    at.write(output, (to_float(at.read(static_cast<const Code*>(codes))) - zero_point) * scale);
  });
}

inline void dequantize(const void* codes, CodeType type, int64_t count, const Affine& affine,
                       float* output) {
  switch (type) {
    case CodeType::kInt8:
      return dequantize_from<int8_t>(codes, count, affine, output);
    case CodeType::kUInt8:
      return dequantize_from<uint8_t>(codes, count, affine, output);
    case CodeType::kInt16:
      return dequantize_from<int16_t>(codes, count, affine, output);
    case CodeType::kUInt16:
      return dequantize_from<uint16_t>(codes, count, affine, output);
    case CodeType::kInt32:
      return dequantize_from<int32_t>(codes, count, affine, output);
  }
}

// +0 where every part is finite, else NaN.
template <typename Floats>
F32 flaws_of(const Floats& floats) {
  F32 flaws = nan_unless_finite(part_of<0>(floats));
  if constexpr (kIsBundle<Floats>) {
    unrolled<kBundleVectors - 1>(
        [&]<int Part>(Count<Part>) { flaws = fma(floats.parts[Part + 1], splat(0.0F), flaws); });
  }
  return flaws;
}

// A range for each lane. Adding +0 turns -0 into +0, so that the order of elements does not matter.
struct LaneRanges {
  template <typename Floats>
  void widen(const Floats& floats) {
    lows = min(fold_parts(floats, [](F32 a, F32 b) { return min(a, b); }), lows);
    highs = max(fold_parts(floats, [](F32 a, F32 b) { return max(a, b); }), highs);
    poison = poison + flaws_of(floats);
  }
  float low() const { return reduce_add(poison) - reduce_max(splat(0.0F) - lows); }
  float high() const { return reduce_max(highs + splat(0.0F)); }

  F32 lows = splat(0.0F);
  F32 highs = splat(0.0F);
  F32 poison = splat(0.0F);
};

inline void widen_range(const float* input, int64_t count, bool per_element, float* low,
                        float* high) {
  const F32 zero = splat(0.0F);
  if (per_element) {
    for_each_vector(count, [&](auto at) {
      const F32 x = at.read(input);
      at.write(low, min(x, at.read(low)) + nan_unless_finite(x));
      at.write(high, max(x, at.read(high)) + zero);
    });
    return;
  }
  LaneRanges ranges{splat(*low), splat(*high)};
  for_each_vector(count, [&](auto at) { ranges.widen(at.read(input, *input)); });
  *low = ranges.low();
  *high = ranges.high();
}

}  // namespace samebits::SAMEBITS_ISA
