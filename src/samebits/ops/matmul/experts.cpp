#include "samebits/ops/matmul/experts.h"

#include <algorithm>
#include <numeric>

#include "samebits/base/interrupt.h"
#include "samebits/base/memory.h"
#include "samebits/ops/strided.h"

namespace samebits {

namespace {

// This bounds the working memory, and changes no byte.
constexpr int64_t kTokensAtOnce = 512;

void apply(const Kernels& kernels, const InputCures& cures, int64_t size, float* row) {
  if (!cures.shift.empty()) {
    kernels.binary(Binary::kSub, row, 1, cures.shift.data(), 1, size, row);
  }
  if (cures.rotation) {
    auto* scratch = reinterpret_cast<float*>(thread_scratch(bytes_of(DType::kFloat32, {size})));
    kernels.hadamard(
        {row, cures.rotation.gain.data(), cures.rotation.signs.data(), size, false, scratch, row});
  }
  if (!cures.gain.empty()) {
    kernels.binary(Binary::kMul, row, 1, cures.gain.data(), 1, size, row);
  }
}

// A token's visit to an expert takes one row of the working memory.
struct Visit {
  int64_t expert;
  int64_t token;

  auto operator<=>(const Visit&) const = default;
};

// By expert, and then by token.
std::vector<Visit> visits_of(const Tensor& choices, int64_t experts, int64_t first, int64_t end) {
  const int64_t each = choices.shape().back();
  std::vector<Visit> visits;
  for (int64_t at = first * each; at < end * each; ++at) {
    if (const int64_t expert = choices.data<int64_t>()[at]; expert >= 0 && expert < experts) {
      visits.push_back({expert, at / each});
    }
  }
  std::sort(visits.begin(), visits.end());
  visits.erase(std::unique(visits.begin(), visits.end()), visits.end());
  return visits;
}

// Returns each visit's result.
float* run_visits(const Context& context, std::span<const Expert> experts, Unary activation,
                  const float* x, std::span<const Visit> visits) {
  const int64_t rows = std::ssize(visits);
  const int64_t outer = experts.front().gate.depth();
  const int64_t inner = experts.front().gate.columns();
  BlockLayout layout;
  const auto tokens_slot = layout.add<float>(rows * outer);
  const auto gates_slot = layout.add<float>(rows * inner);
  const auto ups_slot = layout.add<float>(rows * inner);
  thread_local Reentrant<ReusedBuffer> buffer;
  std::byte* memory = buffer.get().reserve(layout.bytes());
  float* tokens = tokens_slot.in(memory);
  float* gates = gates_slot.in(memory);
  float* ups = ups_slot.in(memory);

  std::vector<LinearJob> widening;
  std::vector<LinearJob> narrowing;
  for (int64_t row = 0, end = 0; row < rows; row = end) {
    while (end < rows && visits[end].expert == visits[row].expert) {
      ++end;
    }
    const Expert& expert = experts[visits[row].expert];
    widening.push_back({{tokens + row * outer, end - row},
                        {{&expert.gate, activation, nullptr, gates + row * inner},
                         {&expert.up, Unary::kIdentity, nullptr, ups + row * inner}}});
    narrowing.push_back({{gates + row * inner, end - row},
                         {{&expert.down, Unary::kIdentity, nullptr, tokens + row * outer}}});
  }
  for_each_index(context.pool, rows, outer, [&](int64_t row) {
    std::copy_n(x + visits[row].token * outer, outer, tokens + row * outer);
    apply(context.kernels, experts[visits[row].expert].before_gate, outer, tokens + row * outer);
  });
  Linear::run_together(context.pool, widening);
  for_each_index(context.pool, rows, inner, [&](int64_t row) {
    float* own = gates + row * inner;
    context.kernels.binary(Binary::kMul, own, 1, ups + row * inner, 1, inner, own);
    apply(context.kernels, experts[visits[row].expert].before_down, inner, own);
  });
  Linear::run_together(context.pool, narrowing);
  return tokens;
}

}  // namespace

void mix_experts(const Context& context, std::span<const Expert> experts, Unary activation,
                 const Routing& routing, Tensor& output) {
  const int64_t size = output.shape().back();
  const int64_t tokens = output.count() / size;
  for (int64_t first = 0; first < tokens; first += kTokensAtOnce) {
    const int64_t end = std::min(tokens, first + kTokensAtOnce);
    const std::vector<Visit> visits = visits_of(routing.choices, std::ssize(experts), first, end);
    float* results = run_visits(context, experts, activation, routing.x.data<float>(), visits);
    const int64_t cost = size * routing.choices.shape().back();
    context.pool.for_ranges(end - first, cost, [&](int64_t begin, int64_t stop) {
      std::copy_n(routing.sums.data<float>() + (first + begin) * size, (stop - begin) * size,
                  output.data<float>() + (first + begin) * size);
      for (int64_t row = 0; row < std::ssize(visits); ++row) {
        if (const auto [expert, token] = visits[row];
            token >= first + begin && token < first + stop) {
          const float* share =
              routing.shares.data<float>() + token * routing.shares.shape().back() + expert;
          float* own = results + row * size;
          float* sum = output.data<float>() + token * size;
          context.kernels.binary(Binary::kMul, own, 1, share, 0, size, own);
          context.kernels.binary(Binary::kAdd, sum, 1, own, 1, size, sum);
        }
      }
    });
  }
}

}  // namespace samebits
