// Identifies the arithmetic. Users keep vectors for years: two builds with the same version give
// the same bytes, and the fingerprint checks that on the CPU at hand.
#pragma once
#include <string>

#include "samebits/ops/context.h"
#include "samebits/tensor/tensor.h"

namespace samebits {

// Raised by any release that changes an output byte.
inline constexpr int kArithmeticVersion = 1;

// 64-bit FNV-1a over tensors' bytes.
class Digest {
 public:
  void add(const Tensor& tensor);
  std::string hex() const;

 private:
  uint64_t state_ = 0xCBF29CE484222325;
};

// Values in [-bound, bound) that depend on the seed and the element's index alone.
Tensor seeded_uniform(const Shape& shape, uint64_t seed, float bound);

// The digest of the kernels' outputs on fixed inputs.
std::string arithmetic_fingerprint(const Context& context);
// The same for the arithmetic that only newer files ask for. It is apart, so that the first stays
// the one that users know.
std::string later_fingerprint(const Context& context);

}  // namespace samebits
