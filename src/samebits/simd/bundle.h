// Several vectors that go through each operation together. A CPU with registers to spare then has
// independent work at hand, and a loop's branches are paid once for all of them.
#pragma once
#include "samebits/simd/common.h"

namespace samebits::SAMEBITS_ISA {

inline constexpr int kBundleVectors = kInt8TilePanels;
inline constexpr int64_t kBundleLanes = int64_t{kBundleVectors} * kLanes;

template <typename Vector>
struct Bundle {
  Vector parts[kBundleVectors];
};

template <typename T>
inline constexpr bool kIsBundle = false;
template <typename Vector>
inline constexpr bool kIsBundle<Bundle<Vector>> = true;
template <typename... Operands>
concept SomeBundle = (kIsBundle<Operands> || ...);

// Beside a bundle, a single vector stands for each part.
template <int Part, typename T>
auto part_of(const T& x) {
  if constexpr (kIsBundle<T>) {
    return x.parts[Part];
  } else {
    return x;
  }
}

// The bundle of make(Count<part>).
template <typename Make>
auto bundle_of(Make make) {
  Bundle<decltype(make(Count<0>{}))> result;
  unrolled<kBundleVectors>([&]<int Part>(Count<Part> part) { result.parts[Part] = make(part); });
  return result;
}

template <typename Function, typename... Operands>
auto on_parts(Function function, const Operands&... operands) {
  if constexpr (SomeBundle<Operands...>) {
    return bundle_of([&]<int Part>(Count<Part>) { return function(part_of<Part>(operands)...); });
  } else {
    return function(operands...);
  }
}

// Calls body(vector) for a bundle's parts in order, or for a single vector.
template <typename T, typename Body>
void for_each_part(const T& x, Body body) {
  unrolled<(kIsBundle<T> ? kBundleVectors : 1)>(
      [&]<int Part>(Count<Part>) { body(part_of<Part>(x)); });
}

// One vector from a bundle's parts, where their order does not matter.
template <typename T, typename Combine>
F32 fold_parts(const T& x, Combine combine) {
  if constexpr (kIsBundle<T> && kBundleVectors > 1) {
    return combine(combine(part_of<0>(x), part_of<1>(x)), combine(part_of<2>(x), part_of<3>(x)));
  } else {
    return part_of<0>(x);
  }
}

#define SAMEBITS_ON_PARTS(function)                                         \
  template <typename... Operands>                                           \
  requires SomeBundle<Operands...>                                          \
  auto function(const Operands&... operands) {                              \
    return on_parts([](auto... x) { return function(x...); }, operands...); \
  }
SAMEBITS_ON_PARTS(fma)
SAMEBITS_ON_PARTS(min)
SAMEBITS_ON_PARTS(max)
SAMEBITS_ON_PARTS(abs)
SAMEBITS_ON_PARTS(select)
SAMEBITS_ON_PARTS(to_float)
SAMEBITS_ON_PARTS(to_int)
#undef SAMEBITS_ON_PARTS

#define SAMEBITS_ON_PARTS(op)                                     \
  template <typename A, typename B>                               \
  requires SomeBundle<A, B>                                       \
  auto operator op(const A& a, const B& b) {                      \
    return on_parts([](auto x, auto y) { return x op y; }, a, b); \
  }
SAMEBITS_ON_PARTS(+)
SAMEBITS_ON_PARTS(-)
SAMEBITS_ON_PARTS(*)
SAMEBITS_ON_PARTS(/)
SAMEBITS_ON_PARTS(<)
#undef SAMEBITS_ON_PARTS

// The numbers of a bundle of rows from `first` on. The last of `count` stands in for missing ones.
inline Bundle<int64_t> rows_from(int64_t first, int64_t count) {
  return bundle_of([=]<int Part>(Count<Part>) { return smaller(first + Part, count - 1); });
}

// Calls body(parts...) for each part of some bundles.
template <typename Body, typename... Bundles>
void for_parts(Body body, const Bundles&... bundles) {
  unrolled<kBundleVectors>([&]<int Part>(Count<Part>) { body(part_of<Part>(bundles)...); });
}

// The position of a bundle in an array.
struct WholeBundle {
  static constexpr int64_t count = kBundleLanes;
  int64_t at;

  template <typename T>
  auto read(const T* array, float /*fill*/ = 0) const {
    return bundle_of([&]<int Part>(Count<Part>) { return load(array + at + Part * kLanes); });
  }
  template <typename T, typename Vectors>
  void write(T* array, const Vectors& x) const {
    unrolled<kBundleVectors>(
        [&]<int Part>(Count<Part>) { store(array + at + Part * kLanes, part_of<Part>(x)); });
  }
};

// The same kind of position, whole and at the start of an array: for working memory.
inline WholeBundle whole(WholeBundle /*at*/) { return {0}; }
inline WholeVector whole(WholeVector /*at*/) { return {0}; }
inline WholeVector whole(PartVector /*at*/) { return {0}; }

template <typename Position>
inline constexpr int64_t kLanesOf = decltype(whole(Position{}))::count;

// As many copies of a vector as a position holds.
template <typename Position, typename Vector>
auto filled(Position /*at*/, Vector x) {
  return x;
}
template <typename Vector>
Bundle<Vector> filled(WholeBundle /*at*/, Vector x) {
  return bundle_of([=](auto) { return x; });
}

// The array's elements at a position, or `absent` in every lane if it is null.
template <typename Position>
auto read_or(Position at, const float* array, float absent) {
  return array != nullptr ? at.read(array) : filled(at, splat(absent));
}

// The loops for a flattened caller. Behind for_each_vector, g++ would leave large bodies as calls.
template <typename Body>
void for_each_vector_from(int64_t first, int64_t end, Body body) {
  for (; first + kLanes <= end; first += kLanes) {
    body(WholeVector{first});
  }
  if (first < end) {
    body(PartVector{first, end - first});
  }
}

// Bundles while they fit, and then vectors.
template <typename Body>
void for_each_bundle(int64_t first, int64_t end, Body body) {
  if constexpr (kBundleVectors > 1) {
    for (; first + kBundleLanes <= end; first += kBundleLanes) {
      body(WholeBundle{first});
    }
  }
  for_each_vector_from(first, end, body);
}

}  // namespace samebits::SAMEBITS_ISA
