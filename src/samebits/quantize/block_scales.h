// Chooses the scales and minimums of a weight in one of GGUF's formats.
#pragma once
#include "samebits/formats/block_parts.h"
#include "samebits/ops/context.h"

namespace samebits {

class BlockScales {
 public:
  // Fits each group of `rows`. An error in input k counts importance[k] times, if there are any.
  BlockScales(const Context& context, const Tensor& rows, const Format& format,
              std::span<const float> importance);

  // The parameters as they are stored, with each group's range widened by `factor`. No scale is 0,
  // and the codes are not set. Throws ValueError if one is beyond float16.
  BlockParts rounded(float factor) const;

 private:
  const Format& format_;
  Shape shape_;
  std::vector<float> scales_;
  std::vector<float> minimums_;
};

// The same parameters for the codes' own format, in which they can be rounded to.
Quantization quantization_of(const BlockParts& parts);

}  // namespace samebits
