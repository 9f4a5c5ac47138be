// The discrete Fourier transform of any length in O(n log n) steps, in float64 and a fixed order.
#pragma once
#include <cstdint>
#include <vector>

#include "samebits/base/memory.h"

namespace samebits {

// std::complex multiplies in a library function, which may round differently on each platform.
struct Complex {
  Complex conjugate() const { return {real, -imaginary}; }
  Complex operator+(Complex other) const {
    return {real + other.real, imaginary + other.imaginary};
  }
  Complex operator-(Complex other) const {
    return {real - other.real, imaginary - other.imaginary};
  }
  Complex operator*(Complex other) const {
    return {real * other.real - imaginary * other.imaginary,
            real * other.imaginary + imaginary * other.real};
  }

  double real = 0;
  double imaginary = 0;
};

class FourierTransform {
 public:
  // Throws ValueError if the tables for this length would be too large.
  explicit FourierTransform(int64_t length);

  // Replaces `length` values by their forward transform. The vector is also the scratch memory.
  void apply(std::vector<Complex>& values) const;
  // The most values that apply() holds in the vector.
  int64_t scratch_length() const { return padded_; }

 private:
  void apply_power_of_two(std::vector<Complex>& values) const;

  int64_t length_;
  // The length itself if that is a power of two. Else Bluestein's method turns the transform into
  // a convolution with a chirp, at this size.
  int64_t padded_;
  MemoryCharge tables_charge_;
  std::vector<Complex> roots_;
  std::vector<Complex> chirp_;
  std::vector<Complex> chirp_spectrum_;
};

}  // namespace samebits
