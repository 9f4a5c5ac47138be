#include "samebits/ops/hadamard.h"

#include "samebits/base/memory.h"
#include "samebits/ops/strided.h"

namespace samebits {

void hadamard(const Context& context, std::span<const float> input, std::span<const float> gain,
              const float* signs, bool is_transposed, float* output) {
  const int64_t size = std::ssize(gain);
  for_each_index(context.pool, std::ssize(input) / size, size, [&](int64_t row) {
    auto* scratch = reinterpret_cast<float*>(thread_scratch(size * int64_t{sizeof(float)}));
    context.kernels.hadamard({&input[row * size], gain.data(), signs, size, is_transposed, scratch,
                              output + row * size});
  });
}

}  // namespace samebits
