// One integer for each axis: sizes, strides or positions. Stored inline, so it never allocates.
#pragma once
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

namespace samebits {

inline constexpr int kMaxRank = 12;

class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}
  explicit Shape(std::span<const int64_t> sizes);
  static Shape filled(int rank, int64_t value);

  int rank() const { return rank_; }
  int64_t& operator[](int64_t axis) { return sizes_[axis]; }
  int64_t operator[](int64_t axis) const { return sizes_[axis]; }
  int64_t back() const { return sizes_[rank_ - 1]; }
  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return sizes_.data() + rank_; }
  void push_back(int64_t size);

  // The axes [first, last).
  Shape slice(int first, int last) const {
    return Shape(std::span(begin() + first, begin() + last));
  }
  // The number of elements. Throws if a size is negative or the product passes kMostElements.
  int64_t count() const;
  int64_t count(int first, int last) const { return slice(first, last).count(); }
  // The strides of a row-major array of this shape, in elements.
  Shape strides() const;

  bool operator==(const Shape& other) const;

 private:
  std::array<int64_t, kMaxRank> sizes_{};
  int rank_ = 0;
};

std::ostream& operator<<(std::ostream& out, const Shape& shape);

// Counts a negative axis from the end. Throws ValueError if it is out of range.
int normalize_axis(int64_t axis, int64_t rank);

}  // namespace samebits
