#include "samebits/runtime/chain_runner.h"

#include <chrono>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/base/interrupt.h"
#include "samebits/base/memory.h"

namespace samebits {

namespace {

// Calls body(), and adds its time to `seconds` unless that is null.
template <typename Body>
void timed(double* seconds, Body body) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = seconds != nullptr ? Clock::now() : Clock::time_point();
  body();
  if (seconds != nullptr) {
    *seconds += std::chrono::duration<double>(Clock::now() - start).count();
  }
}

struct BlockMemory {
  ReusedBuffer inner_values;
  std::vector<Tensor> tensors;
  std::vector<Tensor*> pointers;
};

}  // namespace

void ChainRunner::reset(std::vector<double>* seconds) {
  chain_ = nullptr;
  seconds_ = seconds;
  last_node_ = SIZE_MAX;
}

void ChainRunner::begin(const Chain& chain) {
  chain_ = &chain;
  calls_.clear();
  tensors_.clear();
}

void ChainRunner::run(size_t node, const Operator& op, const Call& call) {
  last_node_ = node;
  if (chain_ != nullptr && calls_.empty()) {
    const std::optional<InnerWindow>& inner = chain_->inner;
    units_ = chain_->slices > 0 ? chain_->slices
             : inner
                 ? inner->window.samples * inner->window.axes[1].output
                 : call.output().shape().count(0, chain_->places.front()[call.inputs.size()].axes);
    chain_ = chain_->suits(units_, call.context.pool.threads()) ? chain_ : nullptr;
  }
  if (chain_ == nullptr) {
    timed(seconds_ != nullptr ? &(*seconds_)[node] : nullptr, [&] { run_operator(op, call); });
    return;
  }
  calls_.push_back({node, &op, &call.node, call.prepared, tensors_.size()});
  for (size_t slot = 0; slot < call.inputs.size(); ++slot) {
    tensors_.push_back(call.input(slot));
  }
  for (const Tensor* output : call.outputs) {
    tensors_.push_back(*output);
  }
  if (calls_.size() == chain_->places.size()) {
    segments_ = call.segments;
    run_chain(call.context);
    chain_ = nullptr;
    tensors_.clear();
  }
}

void ChainRunner::run_chain(const Context& context) {
  const int64_t blocks = round_up(ceil_div(units_, chain_->most_units), context.pool.threads());
  const size_t steps = seconds_ != nullptr ? calls_.size() : 0;
  std::vector<double> seconds(blocks * steps);
  double whole = 0;
  timed(steps > 0 ? &whole : nullptr, [&] {
    context.pool.run(blocks, [&](int64_t block) {
      run_block(context, units_ * block / blocks * chain_->unit_rows,
                units_ * (block + 1) / blocks * chain_->unit_rows,
                std::span(seconds).subspan(block * steps, steps));
    });
  });
  const double busy = std::accumulate(seconds.begin(), seconds.end(), 0.0);
  for (size_t index = 0; busy > 0 && index < seconds.size(); ++index) {
    (*seconds_)[calls_[index % steps].index] += whole * seconds[index] / busy;
  }
}

void ChainRunner::run_block(const Context& context, int64_t begin, int64_t end,
                            std::span<double> seconds) {
  ThreadPool alone(1);
  const Context own_context{context.kernels, alone};
  thread_local Reentrant<BlockMemory> reused;
  auto& [inner_values, tensors, pointers] = reused.get();
  const std::optional<InnerWindow>& inner = chain_->inner;
  const std::pair later(begin, end - begin);
  const std::pair earlier = inner ? inner->window.input_lines(begin, end) : later;
  const int64_t most_rows = std::max(earlier.second, later.second);
  std::byte* memory = inner_values.reserve(checked_mul(chain_->memory_for_row, most_rows));
  for (size_t step = 0; step < calls_.size(); ++step) {
    const Deferred& call = calls_[step];
    const std::vector<RowPlace>& places = chain_->places[step];
    const auto [first, count] = inner && step < inner->step ? earlier : later;
    tensors.resize(std::max(tensors.size(), places.size()));
    pointers.clear();
    for (size_t slot = 0; slot < places.size(); ++slot) {
      const auto& [axes, offset, rows_in_slice] = places[slot];
      Tensor& whole = tensors_[call.first_tensor + slot];
      const Shape& shape = whole.shape();
      if (axes == 0 && !offset) {
        pointers.push_back(&whole);
        continue;
      }
      tensors[slot] =
          Tensor(whole.dtype(), with_rows(shape, axes, count * rows_in_slice),
                 offset ? memory + *offset * most_rows
                        : whole.data() + shape.count(axes, shape.rank()) * size_of(whole.dtype()) *
                                             first * rows_in_slice);
      pointers.push_back(&tensors[slot]);
    }
    const size_t inputs = call.node->inputs.size();
    Call block{own_context,
               *call.node,
               {pointers.data(), inputs},
               std::span(pointers).subspan(inputs),
               call.prepared};
    block.segments = segments_;
    block.slices = chain_->slices > 0 ? Slices{first, count} : Slices();
    block.first_row = places.front().axes == 0 ? first : 0;
    block.first_input_row = inner && step == inner->step ? earlier.first : 0;
    timed(seconds.empty() ? nullptr : &seconds[step], [&] { run_operator(*call.op, block); });
  }
}

}  // namespace samebits
