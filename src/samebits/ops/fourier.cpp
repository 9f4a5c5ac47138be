#include "samebits/ops/fourier.h"

#include <bit>
#include <utility>

#include "samebits/base/error.h"
#include "samebits/base/scalar_math.h"

namespace samebits {

namespace {

constexpr int64_t kLongestTransform = int64_t{1} << 24;

// exp(-2 pi i part / whole)
Complex root_of_unity(int64_t part, int64_t whole) {
  return {portable_sin_of_turn(4 * part + whole, 4 * whole), -portable_sin_of_turn(part, whole)};
}

int64_t padded_length(int64_t length) {
  if (length > kLongestTransform) {
    throw ValueError("the transform has ", length, " points; at most ", kLongestTransform,
                     " are allowed");
  }
  const auto size = static_cast<uint64_t>(length);
  return static_cast<int64_t>(std::has_single_bit(size) ? size : std::bit_ceil(2 * size - 1));
}

}  // namespace

FourierTransform::FourierTransform(int64_t length)
    : length_(length), padded_(padded_length(length)) {
  const int64_t chirp_entries = padded_ == length_ ? 0 : length_ + padded_;
  tables_charge_.add((padded_ / 2 + chirp_entries) * int64_t{sizeof(Complex)});
  roots_.reserve(padded_ / 2);
  for (int64_t k = 0; k < padded_ / 2; ++k) {
    roots_.push_back(root_of_unity(k, padded_));
  }
  if (padded_ == length_) {
    return;
  }
  chirp_.reserve(length_);
  chirp_spectrum_.resize(padded_);
  for (int64_t k = 0; k < length_; ++k) {
    chirp_.push_back(root_of_unity(k * k % (2 * length_), 2 * length_));
    chirp_spectrum_[k] = chirp_spectrum_[(padded_ - k) % padded_] = chirp_[k].conjugate();
  }
  apply_power_of_two(chirp_spectrum_);
}

void FourierTransform::apply_power_of_two(std::vector<Complex>& values) const {
  for (int64_t index = 1, reversed = 0; index < padded_; ++index) {
    int64_t bit = padded_ / 2;
    for (; (reversed & bit) != 0; bit /= 2) {
      reversed ^= bit;
    }
    reversed |= bit;
    if (index < reversed) {
      std::swap(values[index], values[reversed]);
    }
  }
  for (int64_t half = 1; half < padded_; half *= 2) {
    const int64_t root_step = padded_ / (2 * half);
    for (int64_t first = 0; first < padded_; first += 2 * half) {
      for (int64_t k = 0; k < half; ++k) {
        const Complex even = values[first + k];
        const Complex odd = values[first + half + k] * roots_[k * root_step];
        values[first + k] = even + odd;
        values[first + half + k] = even - odd;
      }
    }
  }
}

void FourierTransform::apply(std::vector<Complex>& values) const {
  if (padded_ == length_) {
    apply_power_of_two(values);
    return;
  }
  for (int64_t k = 0; k < length_; ++k) {
    values[k] = values[k] * chirp_[k];
  }
  values.resize(padded_);
  apply_power_of_two(values);
  // The way back is a forward transform between two conjugations.
  for (int64_t k = 0; k < padded_; ++k) {
    values[k] = (values[k] * chirp_spectrum_[k]).conjugate();
  }
  apply_power_of_two(values);
  values.resize(length_);
  const Complex share{1 / static_cast<double>(padded_)};
  for (int64_t k = 0; k < length_; ++k) {
    values[k] = values[k].conjugate() * share * chirp_[k];
  }
}

}  // namespace samebits
