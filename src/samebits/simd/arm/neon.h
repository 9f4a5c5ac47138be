// 16 lanes in four NEON registers. portable.h says what each function means. The product of quads
// is in neon_products.h or neondot_products.h.
#pragma once
#include <arm_neon.h>

#include <cstdint>

namespace samebits::SAMEBITS_ISA {

inline constexpr int kLanes = 16;
// Six rows would fit, but clang then spills.
inline constexpr int kFloatTileRows = 4;
inline constexpr int kFloatTilePanels = 1;
inline constexpr int kInt8TileRows = 4;
inline constexpr int kInt8TilePanels = 1;
inline constexpr int kBagVectors = 4;

template <typename Register>
struct Quarters {
  Register q0;
  Register q1;
  Register q2;
  Register q3;
};
using F32 = Quarters<float32x4_t>;
using I32 = Quarters<int32x4_t>;
using Mask = Quarters<uint32x4_t>;

template <typename Function, typename... Vectors>
[[gnu::always_inline]] inline auto each_quarter(Function function, Vectors... x) {
  return Quarters<decltype(function(x.q0...))>{function(x.q0...), function(x.q1...),
                                               function(x.q2...), function(x.q3...)};
}

inline F32 splat(float x) {
  return each_quarter([=] { return vdupq_n_f32(x); });
}
inline I32 splat(int32_t x) {
  return each_quarter([=] { return vdupq_n_s32(x); });
}

inline F32 splat_half(uint16_t bits) {
  const float32x4_t x = vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits)));
  return {x, x, x, x};
}
inline I32 splat_halves(int32_t low, int32_t high) {
  return {vdupq_n_s32(low), vdupq_n_s32(low), vdupq_n_s32(high), vdupq_n_s32(high)};
}

inline Mask as_unsigned(I32 x) {
  return each_quarter([](int32x4_t q) { return vreinterpretq_u32_s32(q); }, x);
}
inline I32 as_signed(Mask x) {
  return each_quarter([](uint32x4_t q) { return vreinterpretq_s32_u32(q); }, x);
}

inline I32 widen(int16x8_t low, int16x8_t high) {
  return {vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)),
          vmovl_high_s16(high)};
}
inline I32 widen(uint16x8_t low, uint16x8_t high) {
  return as_signed({vmovl_u16(vget_low_u16(low)), vmovl_high_u16(low),
                    vmovl_u16(vget_low_u16(high)), vmovl_high_u16(high)});
}

inline F32 load(const float* from) {
  return {vld1q_f32(from), vld1q_f32(from + 4), vld1q_f32(from + 8), vld1q_f32(from + 12)};
}
inline F32 load_halves(const uint16_t* from) {
  const auto four = [=](int64_t at) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from + at)));
  };
  return {four(0), four(4), four(8), four(12)};
}
// Four bytes, four times over.
inline int8x16_t splat_quad(const int8_t* from) {
  int32_t quad = 0;
  __builtin_memcpy(&quad, from, sizeof(quad));
  return vreinterpretq_s8_s32(vdupq_n_s32(quad));
}
inline I32 load(const int32_t* from) {
  return {vld1q_s32(from), vld1q_s32(from + 4), vld1q_s32(from + 8), vld1q_s32(from + 12)};
}
inline I32 load(const int16_t* from) { return widen(vld1q_s16(from), vld1q_s16(from + 8)); }
inline I32 load(const uint16_t* from) { return widen(vld1q_u16(from), vld1q_u16(from + 8)); }
inline I32 load(const int8_t* from) {
  const int8x16_t bytes = vld1q_s8(from);
  return widen(vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
}
inline I32 load(const uint8_t* from) {
  const uint8x16_t bytes = vld1q_u8(from);
  return widen(vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes));
}

// There is no masked load.
inline float32x4_t load_first_4(const float* from, int64_t count, float fill) {
  if (count >= 4) {
    return vld1q_f32(from);
  }
  return float32x4_t{count > 0 ? from[0] : fill, count > 1 ? from[1] : fill,
                     count > 2 ? from[2] : fill, fill};
}
inline F32 load_first(const float* from, int64_t count, float fill) {
  return {load_first_4(from, count, fill), load_first_4(from + 4, count - 4, fill),
          load_first_4(from + 8, count - 8, fill), load_first_4(from + 12, count - 12, fill)};
}

inline uint16x8_t low_words(int32x4_t first, int32x4_t second) {
  return vuzp1q_u16(vreinterpretq_u16_s32(first), vreinterpretq_u16_s32(second));
}
inline uint8x16_t low_bytes(I32 x) {
  return vuzp1q_u8(vreinterpretq_u8_u16(low_words(x.q0, x.q1)),
                   vreinterpretq_u8_u16(low_words(x.q2, x.q3)));
}

inline void store(float* to, F32 x) {
  vst1q_f32(to, x.q0);
  vst1q_f32(to + 4, x.q1);
  vst1q_f32(to + 8, x.q2);
  vst1q_f32(to + 12, x.q3);
}
inline void store(int32_t* to, I32 x) {
  vst1q_s32(to, x.q0);
  vst1q_s32(to + 4, x.q1);
  vst1q_s32(to + 8, x.q2);
  vst1q_s32(to + 12, x.q3);
}
inline void store(uint16_t* to, I32 x) {
  vst1q_u16(to, low_words(x.q0, x.q1));
  vst1q_u16(to + 8, low_words(x.q2, x.q3));
}
inline void store(uint8_t* to, I32 x) { vst1q_u8(to, low_bytes(x)); }

inline F32 operator+(F32 a, F32 b) {
  return each_quarter([](auto x, auto y) { return vaddq_f32(x, y); }, a, b);
}
inline F32 operator-(F32 a, F32 b) {
  return each_quarter([](auto x, auto y) { return vsubq_f32(x, y); }, a, b);
}
inline F32 operator*(F32 a, F32 b) {
  return each_quarter([](auto x, auto y) { return vmulq_f32(x, y); }, a, b);
}
inline F32 operator/(F32 a, F32 b) {
  return each_quarter([](auto x, auto y) { return vdivq_f32(x, y); }, a, b);
}
inline F32 fma(F32 a, F32 b, F32 c) {
  return each_quarter([](auto x, auto y, auto z) { return vfmaq_f32(z, x, y); }, a, b, c);
}
inline F32 sqrt(F32 x) {
  return each_quarter([](auto q) { return vsqrtq_f32(q); }, x);
}
inline F32 round(F32 x) {
  return each_quarter([](auto q) { return vrndnq_f32(q); }, x);
}

inline Mask operator<(F32 a, F32 b) {
  return each_quarter([](auto x, auto y) { return vcltq_f32(x, y); }, a, b);
}
inline Mask operator==(F32 a, F32 b) {
  return each_quarter([](auto x, auto y) { return vceqq_f32(x, y); }, a, b);
}
inline F32 select(Mask mask, F32 yes, F32 no) {
  return each_quarter([](auto m, auto x, auto y) { return vbslq_f32(m, x, y); }, mask, yes, no);
}

// Arm's own fmin and fmax treat NaN and the zeros' signs differently.
inline F32 min(F32 a, F32 b) { return select(a < b, a, b); }
inline F32 max(F32 a, F32 b) { return select(b < a, a, b); }

// Unsigned, because g++ assumes that its signed intrinsics do not wrap.
inline I32 operator+(I32 a, I32 b) {
  return as_signed(
      each_quarter([](auto x, auto y) { return vaddq_u32(x, y); }, as_unsigned(a), as_unsigned(b)));
}
inline I32 operator*(I32 a, I32 b) {
  return as_signed(
      each_quarter([](auto x, auto y) { return vmulq_u32(x, y); }, as_unsigned(a), as_unsigned(b)));
}
inline I32 operator&(I32 a, I32 b) {
  return each_quarter([](auto x, auto y) { return vandq_s32(x, y); }, a, b);
}
inline I32 operator|(I32 a, I32 b) {
  return each_quarter([](auto x, auto y) { return vorrq_s32(x, y); }, a, b);
}
inline I32 operator^(I32 a, I32 b) {
  return each_quarter([](auto x, auto y) { return veorq_s32(x, y); }, a, b);
}
template <int Bits>
I32 shift_left(I32 x) {
  return each_quarter([](int32x4_t q) { return vshlq_n_s32(q, Bits); }, x);
}

inline I32 shift_right(I32 x, I32 counts) {
  return as_signed(each_quarter([](auto q, auto by) { return vshlq_u32(q, vnegq_s32(by)); },
                                as_unsigned(x), counts));
}

inline void store_bytes(uint8_t* to, I32 first, I32 second, uint8_t flip) {
  vst1q_u8(to, veorq_u8(low_bytes(first), vdupq_n_u8(flip)));
  vst1q_u8(to + kLanes, veorq_u8(low_bytes(second), vdupq_n_u8(flip)));
}

template <int Distance>
F32 swap_lanes(F32 x) {
  if constexpr (Distance == 8) {
    return {x.q2, x.q3, x.q0, x.q1};
  } else if constexpr (Distance == 4) {
    return {x.q1, x.q0, x.q3, x.q2};
  } else {
    return each_quarter([](auto q) { return Distance == 2 ? vextq_f32(q, q, 2) : vrev64q_f32(q); },
                        x);
  }
}
inline F32 look_up(F32 table, I32 indices) {
  const uint8x16x4_t bytes{{vreinterpretq_u8_f32(table.q0), vreinterpretq_u8_f32(table.q1),
                            vreinterpretq_u8_f32(table.q2), vreinterpretq_u8_f32(table.q3)}};
  return each_quarter(
      [&](int32x4_t at) {
        return vreinterpretq_f32_u8(vqtbl4q_u8(bytes, vreinterpretq_u8_s32(at)));
      },
      (indices & splat(15)) * splat(0x04040404) + splat(0x03020100));
}

inline I32 load_byte_table(const uint8_t* from) {
  return each_quarter([=] { return vreinterpretq_s32_u8(vld1q_u8(from)); });
}
inline I32 look_up_bytes(I32 table, I32 indices) {
  return each_quarter(
      [entries = vreinterpretq_u8_s32(table.q0)](int32x4_t at) {
        return vreinterpretq_s32_u8(vqtbl1q_u8(entries, vreinterpretq_u8_s32(at)));
      },
      indices);
}
inline I32 select_bytes(I32 flags, I32 yes, I32 no) {
  return each_quarter(
      [](int32x4_t flag, int32x4_t a, int32x4_t b) {
        return vbslq_s32(vreinterpretq_u32_u8(vcltzq_s8(vreinterpretq_s8_s32(flag))), a, b);
      },
      flags, yes, no);
}
inline I32 clear_flagged_bytes(I32 flags, I32 same) { return select_bytes(flags, splat(0), same); }

inline I32 to_int(F32 x) {
  return each_quarter([](auto q) { return vcvtnq_s32_f32(q); }, x);
}
inline F32 to_float(I32 x) {
  return each_quarter([](auto q) { return vcvtq_f32_s32(q); }, x);
}
inline I32 bits_of(F32 x) {
  return each_quarter([](auto q) { return vreinterpretq_s32_f32(q); }, x);
}
inline F32 from_bits(I32 x) {
  return each_quarter([](auto q) { return vreinterpretq_f32_s32(q); }, x);
}

inline F32 nan_to_zero(F32 x) {
  return from_bits(bits_of(x) & as_signed(x == x));  // NOLINT(misc-redundant-expression)
}

// Arm's own reductions combine neighbouring lanes first, which would round differently.
template <typename Combine>
float reduce(F32 x, Combine combine) {
  const float32x4_t four = combine(combine(x.q0, x.q2), combine(x.q1, x.q3));
  const float32x4_t two = combine(four, vextq_f32(four, four, 2));
  return vgetq_lane_f32(combine(two, vdupq_laneq_f32(two, 1)), 0);
}
inline float reduce_add(F32 x) {
  return reduce(x, [](auto a, auto b) { return vaddq_f32(a, b); });
}
inline float reduce_max(F32 x) {
  return reduce(x, [](auto a, auto b) { return vbslq_f32(vcltq_f32(b, a), a, b); });
}

// 16 lanes of 16 bits.
struct I16 {
  int16x8_t low;
  int16x8_t high;
};

inline I16 to_words(uint8x16_t x) {
  return {vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(x))), vreinterpretq_s16_u16(vmovl_high_u8(x))};
}

inline I32 add_products(I32 sums, I16 a, I16 b) {
  return {vmlal_s16(sums.q0, vget_low_s16(a.low), vget_low_s16(b.low)),
          vmlal_high_s16(sums.q1, a.low, b.low),
          vmlal_s16(sums.q2, vget_low_s16(a.high), vget_low_s16(b.high)),
          vmlal_high_s16(sums.q3, a.high, b.high)};
}

inline I32 add_pair_products(I32 sums, const uint8_t* a, const uint8_t* b, const int16_t* weights) {
  const int16x8x2_t low = vld2q_s16(weights);
  const int16x8x2_t high = vld2q_s16(weights + kLanes);
  sums = add_products(sums, to_words(vld1q_u8(a)), {low.val[0], high.val[0]});
  return add_products(sums, to_words(vld1q_u8(b)), {low.val[1], high.val[1]});
}

struct WordPairs {
  I16 first;
  I16 second;
};

inline WordPairs load_word_pairs(const int16_t* from) {
  const int16x8x2_t low = vld2q_s16(from);
  const int16x8x2_t high = vld2q_s16(from + kLanes);
  return {{low.val[0], high.val[0]}, {low.val[1], high.val[1]}};
}
inline WordPairs load_word_pairs(const int8_t* from) {
  const int8x16x2_t bytes = vld2q_s8(from);
  const auto widened = [](int8x16_t x) { return I16{vmovl_s8(vget_low_s8(x)), vmovl_high_s8(x)}; };
  return {widened(bytes.val[0]), widened(bytes.val[1])};
}
inline I32 add_word_products(I32 sums, const int16_t* pair, WordPairs columns) {
  const auto repeated = [](int16_t word) { return I16{vdupq_n_s16(word), vdupq_n_s16(word)}; };
  return add_products(add_products(sums, repeated(pair[0]), columns.first), repeated(pair[1]),
                      columns.second);
}

// Through bytes, so that T may be any type of 32 bits.
template <typename T>
[[gnu::always_inline]] inline void transpose_4x4(const T* from, int64_t from_stride, T* to,
                                                 int64_t to_stride) {
  const auto read = [=](int64_t row) {
    return vreinterpretq_u32_u8(
        vld1q_u8(reinterpret_cast<const uint8_t*>(from + row * from_stride)));
  };
  const auto write = [=](int64_t row, uint32x4_t x) {
    vst1q_u8(reinterpret_cast<uint8_t*>(to + row * to_stride), vreinterpretq_u8_u32(x));
  };
  const uint32x4x2_t even = vzipq_u32(read(0), read(2));
  const uint32x4x2_t odd = vzipq_u32(read(1), read(3));
  write(0, vzip1q_u32(even.val[0], odd.val[0]));
  write(1, vzip2q_u32(even.val[0], odd.val[0]));
  write(2, vzip1q_u32(even.val[1], odd.val[1]));
  write(3, vzip2q_u32(even.val[1], odd.val[1]));
}

template <typename T>
void transpose_8x8(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
#pragma GCC unroll 4
  for (int64_t block = 0; block < 4; ++block) {
    const int64_t row = block / 2 * 4;
    const int64_t column = block % 2 * 4;
    transpose_4x4(from + row * from_stride + column, from_stride, to + column * to_stride + row,
                  to_stride);
  }
}

}  // namespace samebits::SAMEBITS_ISA
