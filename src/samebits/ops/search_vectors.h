// Vectors in fewer bits, for search indexes. The codes are those of sentence-transformers.
#pragma once
#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

struct BucketedVectors {
  Tensor codes;
  // How many values lay outside their range.
  int64_t clipped;
};

// Cuts each dimension's range, from the least to the greatest of its `ranges` [count, size], into
// 255 steps, and gives the step of each value of `vectors` [rows, size]. int8 codes are 128 less.
BucketedVectors bucket_vectors(const Context& context, const Tensor& vectors, const Tensor& ranges,
                               bool is_signed);

// A bit for each value, set if it is positive, the first in a byte's highest. int8 bytes are 128
// less.
Tensor binarize_vectors(const Context& context, const Tensor& vectors, bool is_signed);

}  // namespace samebits
