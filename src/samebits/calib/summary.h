// What a calibration method must remember of a group's values, beyond their range.
//
// Both summaries hold integers only, so adding to them is exact and the order of the values, of the
// batches and of the threads cannot matter.
#pragma once
#include <span>
#include <vector>

#include "samebits/formats/grouping.h"
#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// The sum of squares as one wide fixed-point number, which holds every float32's square.
class SquareSum {
 public:
  // The count, then digits of 32 bits, lowest first.
  static constexpr size_t kWords = 21;

  void add(std::span<const float> values);
  void merge(const SquareSum& other);
  double root_mean_square() const;

  // Empty until something is added.
  std::vector<int64_t> words;

 private:
  void carry();
};

// Bins that are fixed in advance: a float's sign, exponent and first 7 bits of mantissa.
class Histogram {
 public:
  struct Bin {
    int64_t key;  // ordered as the values are
    int64_t count;
    int64_t low_bits_sum;

    // The mean of its values, so a bin of equal values is exact.
    float value() const;
    bool is_valid() const;
  };

  void add(std::span<const float> values);
  void merge(const Histogram& other);

  // The bins that are not empty, in the order of their keys.
  std::vector<Bin> bins;
};

enum class Needs : uint8_t { kRangeOnly, kSquares, kHistogram };

struct Summary {
  void merge(const Summary& other);

  SquareSum squares;
  Histogram histogram;
};

// Calls take(group, summary) once for each group of x, from several threads. x is finite float32.
void summarize(const Context& context, const Tensor& x, const Grouping& grouping, Needs needs,
               FunctionRef<void(int64_t, const Summary&)> take);

}  // namespace samebits
