// A depthwise convolution on 64 channels at a time, for AVX-512. A lane multiplies four taps as
// bytes with VNNI, and two as words without it.
//
// Interleaving the taps leaves the channels in another order: each 128-bit block of sum p has
// channels 4p to 4p + 3 of that block's 16. Narrowing to codes happens to undo that.
#pragma once
#include "samebits/kernels/depthwise.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int64_t kMostWideTaps = 64;
// Only VNNI multiplies whole bytes without saturating.
inline constexpr int kLaneTaps = kNarrowWeightsHave8Bits ? 4 : 2;

inline Bundle<I32> interleave_bytes(__m512i a, __m512i b, __m512i c, __m512i d) {
  const __m512i low_ab = _mm512_unpacklo_epi8(a, b);
  const __m512i high_ab = _mm512_unpackhi_epi8(a, b);
  const __m512i low_cd = _mm512_unpacklo_epi8(c, d);
  const __m512i high_cd = _mm512_unpackhi_epi8(c, d);
  return {{{_mm512_unpacklo_epi16(low_ab, low_cd)},
           {_mm512_unpackhi_epi16(low_ab, low_cd)},
           {_mm512_unpacklo_epi16(high_ab, high_cd)},
           {_mm512_unpackhi_epi16(high_ab, high_cd)}}};
}

// The same for two taps, which become words. `Signed` says how.
template <bool Signed>
Bundle<I32> interleave_words(__m512i a, __m512i b) {
  const __m512i low = _mm512_unpacklo_epi8(a, b);
  const __m512i high = _mm512_unpackhi_epi8(a, b);
  const auto tops = [](__m512i x) {
    return (Signed ? select_bytes({x}, splat(-1), splat(0)) : splat(0)).all;
  };
  return {{{_mm512_unpacklo_epi8(low, tops(low))},
           {_mm512_unpackhi_epi8(low, tops(low))},
           {_mm512_unpacklo_epi8(high, tops(high))},
           {_mm512_unpackhi_epi8(high, tops(high))}}};
}

// A lane's taps, from `tap` on.
template <bool Signed, typename Read>
Bundle<I32> interleave_taps(int64_t tap, Read read) {
  if constexpr (kLaneTaps == 4) {
    return interleave_bytes(read(tap), read(tap + 1), read(tap + 2), read(tap + 3));
  } else {
    return interleave_words<Signed>(read(tap), read(tap + 1));
  }
}

template <typename Vector>
Vector add_tap_products(Vector sums, Vector codes, Vector weights) {
  if constexpr (kLaneTaps == 4) {
    return add_quad_products(sums, codes, weights);
  } else {
    return add_word_products(sums, codes, weights);
  }
}

// Between that order and the channels' own, either way.
inline Bundle<I32> transpose_blocks(const Bundle<I32>& x) {
  const __m512i low01 = _mm512_shuffle_i32x4(x.parts[0].all, x.parts[1].all, 0x44);
  const __m512i high01 = _mm512_shuffle_i32x4(x.parts[0].all, x.parts[1].all, 0xEE);
  const __m512i low23 = _mm512_shuffle_i32x4(x.parts[2].all, x.parts[3].all, 0x44);
  const __m512i high23 = _mm512_shuffle_i32x4(x.parts[2].all, x.parts[3].all, 0xEE);
  return {{{_mm512_shuffle_i32x4(low01, low23, 0x88)},
           {_mm512_shuffle_i32x4(low01, low23, 0xDD)},
           {_mm512_shuffle_i32x4(high01, high23, 0x88)},
           {_mm512_shuffle_i32x4(high01, high23, 0xDD)}}};
}

// A register holds 64 channels of one pixel, or 32 of each of two, which lie `apart`.
template <int Pixels>
__m512i load_channels(const void* from, int64_t apart) {
  if constexpr (Pixels == 1) {
    return _mm512_loadu_si512(from);
  } else {
    return _mm512_inserti64x4(_mm512_castsi256_si512(load_256(from)),
                              load_256(static_cast<const char*>(from) + apart), 1);
  }
}

// Some channels' filters. `Taps` is 0 if the number is only known at run time.
template <int Taps, int Pixels>
class DepthwiseFilters {
 public:
  DepthwiseFilters(const CodeDepthwise& job, int64_t channel) : taps_(job.input.taps) {
    const auto read = [&](int64_t tap) {
      return tap < taps() ? load_channels<Pixels>(job.bytes + tap * job.input.channels + channel, 0)
                          : splat(0).all;
    };
    for_each_step(
        [&](int64_t tap) { weights_[tap / kLaneTaps] = interleave_taps<true>(tap, read); });
  }

  Bundle<I32> add(Bundle<I32> sums, const uint8_t* const* pixels, int64_t at, int64_t apart) const {
    // Any bytes will do for a tap that is not there.
    const auto read = [&](int64_t tap) {
      return load_channels<Pixels>(pixels[smaller(tap, taps() - 1)] + at, apart);
    };
    for_each_step([&](int64_t tap) {
      sums = on_parts([](auto... operands) { return add_tap_products(operands...); }, sums,
                      interleave_taps<false>(tap, read), weights_[tap / kLaneTaps]);
    });
    return sums;
  }

 private:
  static constexpr int kSteps = (Taps + kLaneTaps - 1) / kLaneTaps;

  int64_t taps() const { return Taps > 0 ? Taps : taps_; }

  template <typename Body>
  void for_each_step(Body body) const {
    unrolled<kSteps>([&]<int Step>(Count<Step>) { body(kLaneTaps * Step); });
    for (int64_t tap = 0; Taps == 0 && tap < taps_; tap += kLaneTaps) {
      body(tap);
    }
  }

  int64_t taps_;
  Bundle<I32> weights_[Taps > 0 ? kSteps : kMostWideTaps / kLaneTaps];
};

template <int Taps, int Pixels>
[[gnu::noinline, gnu::flatten]] void depthwise_to_codes(const CodeDepthwise& job, int64_t channel) {
  const auto by_channel = [=](const auto* array) {
    return bundle_of([=]<int Part>(Count<Part>) {
      return load(array + channel + Part % (4 / Pixels) * kLanes);
    });
  };
  const DepthwiseFilters<Taps, Pixels> filters(job, channel);
  const Bundle<I32> starts =
      transpose_blocks(by_channel(job.finish.code_bias) +
                       splat(-job.parameters.zero_point) * by_channel(job.weight_sums));
  const auto multipliers =
      on_parts(from_bits, transpose_blocks(on_parts(bits_of, by_channel(job.finish.multipliers))));
  const Requantize requantize(job.finish.range);
  const TapRuns<uint8_t> input = job.input;
  const int64_t stride = job.finish.epilogue.output_stride;
  uint8_t* output = job.finish.codes + channel;
  for (const TapRun<uint8_t>* run = input.runs; run < input.runs + input.count; ++run) {
    const uint8_t* own_taps[Taps + 1];
    unrolled<Taps>([&]<int Tap>(Count<Tap>) { own_taps[Tap] = run->taps[Tap]; });
    const int64_t pixels = run->pixels;
    for (int64_t pixel = 0; pixel < pixels; pixel += Pixels) {
      const int64_t next = pixel + 1 < pixels ? 1 : 0;
      const auto sums = filters.add(starts, Taps > 0 ? own_taps : run->taps,
                                    pixel * input.step + channel, next * input.step);
      const __m512i codes = requantize.narrowed(to_float(sums), multipliers).all;
      if constexpr (Pixels == 1) {
        _mm512_storeu_si512(output + pixel * stride, codes);
      } else {
        store_256(output + pixel * stride, _mm512_castsi512_si256(codes));
        store_256(output + (pixel + next) * stride, _mm512_extracti64x4_epi64(codes, 1));
      }
    }
    output += pixels * stride;
  }
}

[[gnu::noinline, gnu::flatten]] inline void depthwise_to_any(const CodeDepthwise& job,
                                                             int64_t channel) {
  alignas(64) int32_t sums[kBlockRows * kBundleLanes];
  const DepthwiseFilters<0, 1> filters(job, channel);
  const TapRuns<uint8_t> input = job.input;
  const WholeBundle at{channel};
  int64_t rows = 0;
  for (const TapRun<uint8_t>* run = input.runs; run < input.runs + input.count; ++run) {
    for (int64_t pixel = 0; pixel < run->pixels; ++pixel, ++rows) {
      WholeBundle{rows * kBundleLanes}.write(
          sums, transpose_blocks(
                    filters.add(filled(at, splat(0)), run->taps, pixel * input.step + channel, 0)));
    }
  }
  finish_sums(
      job.finish, rows, at, splat(-job.parameters.zero_point) * at.read(job.weight_sums),
      [&](int64_t row) { return WholeBundle{row * kBundleLanes}.read(sums); },
      [scale = job.parameters.scale](int64_t) { return scale; });
}

// The last channels overlap those before them, so that no load passes a pixel's end.
template <int Taps>
void depthwise_by_bundles(const CodeDepthwise& job) {
  constexpr int64_t kHalf = kBundleLanes / 2;
  const int64_t channels = job.input.channels;
  for (int64_t done = 0; done < channels; done += kBundleLanes) {
    if (job.finish.codes == nullptr) {
      depthwise_to_any(job, smaller(done, channels - kBundleLanes));
    } else if (channels - done > kHalf && channels >= kBundleLanes) {
      depthwise_to_codes<Taps, 1>(job, smaller(done, channels - kBundleLanes));
    } else {
      for (int64_t half = done; half < channels; half += kHalf) {
        depthwise_to_codes<Taps, 2>(job, smaller(half, channels - kHalf));
      }
    }
  }
}

inline void wide_depthwise(const CodeDepthwise& job) {
  constexpr int kUsualTaps = 9;
  if (job.bytes == nullptr || job.input.taps > kMostWideTaps ||
      job.input.channels < (job.finish.codes != nullptr ? kBundleLanes / 2 : kBundleLanes)) {
    return code_depthwise(job);
  }
  job.input.taps == kUsualTaps ? depthwise_by_bundles<kUsualTaps>(job)
                               : depthwise_by_bundles<0>(job);
}

constexpr Kernels with_wide_depthwise(Kernels table) {
  table.code_depthwise = wide_depthwise;
  return table;
}

}  // namespace samebits::SAMEBITS_ISA
