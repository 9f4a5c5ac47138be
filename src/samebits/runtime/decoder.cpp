#include "samebits/runtime/decoder.h"

#include <algorithm>
#include <numeric>

#include "samebits/base/checked.h"
#include "samebits/ops/attention/attention.h"
#include "samebits/ops/cast.h"
#include "samebits/passes/decoding.h"
#include "samebits/passes/passes.h"

namespace samebits {

namespace {

constexpr std::string_view kPastPrefix = "past_key_values";
// The graph sees the cache padded on the left to a multiple of this many tokens. Its shapes then
// change, and need a new plan, only once in that many steps.
constexpr int64_t kPastStep = 128;

Tensor row_of(const std::vector<int64_t>& values) {
  return Tensor::of(values).reshaped({1, std::ssize(values)});
}

std::vector<int64_t> counting(int64_t first, int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

bool has_port(const std::vector<Port>& ports, std::string_view name) {
  return std::ranges::count(ports, name, &Port::name) > 0;
}

}  // namespace

Decoder::Decoder(Graph graph, const std::string& name, int64_t context, int64_t threads,
                 const Kernels& kernels)
    : context_(context) {
  if (!has_port(graph.inputs, "input_ids") || !has_port(graph.outputs, "logits")) {
    throw ModelError("'", name, "' takes ", port_names(graph.inputs), " and gives ",
                     port_names(graph.outputs),
                     "; a language model takes input_ids and gives logits");
  }
  find_caches(graph);
  ThreadPool pool(threads);
  optimize({kernels, pool}, graph);
  grows_in_place_ = !caches_.empty() && has_port(graph.inputs, "attention_mask") &&
                    has_port(graph.inputs, "position_ids") &&
                    cache_in_place({kernels, pool}, graph, kPastPrefix);
  select_logits(graph);
  session_ = std::make_unique<Session>(std::move(graph), threads, kernels);
}

void Decoder::find_caches(Graph& graph) {
  // Optimum's merged export has a branch without a cache and one with. The latter also works on an
  // empty cache, so it is the only one that is kept.
  std::erase_if(graph.inputs, [&](const Port& port) {
    if (port.name == "use_cache_branch") {
      static_cast<ValueInfo&>(graph.values[port.value]) =
          ValueInfo::of_constant(Tensor::filled(DType::kBool, {1}, uint8_t{1}));
    }
    return port.name == "use_cache_branch";
  });
  for (const Port& port : graph.inputs) {
    if (port.name == "input_ids" || port.name == "attention_mask" || port.name == "position_ids") {
      continue;
    }
    const std::optional<Dims>& shape = graph.values[port.value].shape;
    if (!port.name.starts_with(kPastPrefix)) {
      throw ModelError("the model takes '", port.name,
                       "'; a language model takes input_ids, attention_mask, position_ids and ",
                       kPastPrefix, ".N.key and .value");
    }
    const std::string output = "present" + port.name.substr(kPastPrefix.size());
    if (!shape || shape->size() != 4 || !(*shape)[1].is_constant() || !(*shape)[3].is_constant() ||
        !has_port(graph.outputs, output)) {
      throw ModelError(
          "the input '", port.name,
          "' must be [batch, heads, tokens, size] with fixed heads and size, and have an output '",
          output, "'");
    }
    caches_.push_back(
        {port.name, output, (*shape)[1].value(), (*shape)[3].value(), port.name.ends_with("key")});
  }
}

bool Decoder::takes(std::string_view name) const {
  return has_port(session_->graph().inputs, name);
}

void Decoder::reserve(State& state, int64_t tokens) const {
  if (tokens <= state.capacity) {
    return;
  }
  const int64_t capacity =
      round_up(std::max(tokens, std::min(2 * state.capacity, context_)), kPastStep);
  std::vector<Tensor> grown;
  for (size_t index = 0; index < caches_.size(); ++index) {
    const Cache& cache = caches_[index];
    grown.push_back(grow_cache(state.capacity > 0 ? state.caches[index] : Tensor(),
                               cache.holds_keys, cache.heads, cache.size, capacity));
  }
  state.caches = std::move(grown);
  state.capacity = capacity;
}

Feeds Decoder::feeds_for(State& state, std::span<const int64_t> tokens, int64_t wanted) const {
  const int64_t past = caches_.empty() ? 0 : std::ssize(state.tokens);
  std::vector<int64_t> ids(state.tokens.begin() + past, state.tokens.end());
  ids.insert(ids.end(), tokens.begin(), tokens.end());
  const int64_t count = std::ssize(ids);
  const int64_t shown =
      grows_in_place_ && count == 1 ? std::min(round_up(past, kPastStep), context_ - 1) : past;
  Feeds feeds{{"input_ids", row_of(ids)},
              {kLogitRows, Tensor::of(counting(count - wanted, wanted))}};
  if (takes("attention_mask")) {
    std::vector<int64_t> mask(shown + count, 1);
    std::fill_n(mask.begin(), shown - past, 0);
    feeds["attention_mask"] = row_of(mask);
  }
  if (takes("position_ids")) {
    feeds["position_ids"] = row_of(counting(past, count));
  }
  if (grows_in_place_) {
    reserve(state, past + count);
    feeds[kCacheCursor] = Tensor::of(Ints{past, state.capacity});
  }
  for (size_t index = 0; index < caches_.size(); ++index) {
    const Shape shape{1, caches_[index].heads, shown, caches_[index].size};
    feeds[caches_[index].input] =
        grows_in_place_ ? Tensor(DType::kFloat32, shape, state.caches[index].data())
                        : (past == 0 ? Tensor(DType::kFloat32, shape) : state.caches[index]);
  }
  for (const Port& port : session_->graph().inputs) {
    feeds[port.name] = cast(session_->context().pool, feeds[port.name],
                            session_->graph().values[port.value].dtype);
  }
  return feeds;
}

Tensor Decoder::feed(State& state, std::span<const int64_t> tokens, int64_t wanted) {
  const int64_t total = std::ssize(state.tokens) + std::ssize(tokens);
  if (tokens.empty() || wanted < 0 || wanted > std::ssize(tokens)) {
    throw ValueError("the logits of ", wanted, " tokens are wanted, and ", tokens.size(),
                     " are given");
  }
  if (total > context_) {
    throw ValueError("the sequence has ", total, " tokens, and the model's context holds ",
                     context_);
  }
  std::vector<std::string> names{"logits"};
  for (size_t index = 0; !grows_in_place_ && index < caches_.size(); ++index) {
    names.push_back(caches_[index].output);
  }
  const std::vector<Tensor> results = session_->run(names, feeds_for(state, tokens, wanted));
  if (!grows_in_place_) {
    state.caches.assign(results.begin() + 1, results.end());
  }
  state.tokens.insert(state.tokens.end(), tokens.begin(), tokens.end());
  return cast(session_->context().pool, results[0], DType::kFloat32)
      .reshaped({wanted, results[0].shape().back()});
}

}  // namespace samebits
