#include "samebits/ops/hadamard.h"

#include "samebits/base/memory.h"
#include "samebits/base/mix.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

Tensor rotated(const Context& context, std::span<const float> gain, const float* signs,
               const Tensor& rows) {
  Tensor result(DType::kFloat32, rows.shape());
  hadamard(context, std::span(rows.data<float>(), rows.count()), gain, signs, false,
           result.data<float>());
  return result;
}

}  // namespace

Rotation Rotation::plain(int64_t size) {
  if (size % kHadamardOrder != 0) {
    throw ValueError("a rotation needs a multiple of ", kHadamardOrder, " inputs, and there are ",
                     size, "; set rotate=False");
  }
  Rotation rotation;
  for (int64_t k = 0; k < size; ++k) {
    const uint64_t random = mix(k + 1);
    rotation.gain.push_back((random & 1) != 0 ? -1.0F : 1.0F);
    rotation.signs.push_back(((random & 2) != 0 ? -1.0F : 1.0F) / kHadamardOrder);
  }
  return rotation;
}

Tensor rotated_inputs(const Context& context, const Rotation& rotation, const Tensor& inputs) {
  return rotation && inputs ? rotated(context, rotation.gain, rotation.signs.data(), inputs)
                            : inputs;
}

Tensor rotated_weight(const Context& context, const Rotation& rotation, const Tensor& rows) {
  std::vector<float> inverses(rotation.gain.size());
  std::ranges::transform(rotation.gain, inverses.begin(), [](float gain) { return 1 / gain; });
  return rotation ? rotated(context, inverses, rotation.signs.data(), rows) : rows;
}

void turn_back(const Context& context, const Rotation& rotation, Tensor& rows) {
  if (rotation) {
    hadamard(context, std::span(rows.data<float>(), rows.count()), rotation.gain,
             rotation.signs.data(), true, rows.data<float>());
  }
}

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
