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

// code = floor((x - low) / ((high - low) / 255)), clamped to 0..255, less 128 if signed. x is from
// `vectors` [rows, size]; low and high are the extremes of its column in `ranges` [count, size].
BucketedVectors bucket_vectors(const Context& context, const Tensor& vectors, const Tensor& ranges,
                               bool is_signed);

// Packs `x > 0` as numpy.packbits does. If signed, 128 is subtracted from each byte.
Tensor binarize_vectors(const Context& context, const Tensor& vectors, bool is_signed);

}  // namespace samebits
