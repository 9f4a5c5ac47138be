#include "samebits/runtime/decoder.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "samebits/base/checked.h"
#include "samebits/ops/attention/paged_attention.h"
#include "samebits/ops/cast.h"
#include "samebits/passes/decoding.h"
#include "samebits/passes/passes.h"
#include "samebits/runtime/flat_batch.h"

namespace samebits {

namespace {

constexpr std::string_view kPastPrefix = "past_key_values";

Tensor row_of(const std::vector<int64_t>& values) {
  return Tensor::of(values).reshaped({1, std::ssize(values)});
}

void append_counting(std::vector<int64_t>& numbers, int64_t first, int64_t count) {
  numbers.resize(numbers.size() + count);
  std::iota(numbers.end() - count, numbers.end(), first);
}

bool has_port(const std::vector<Port>& ports, std::string_view name) {
  return std::ranges::count(ports, name, &Port::name) > 0;
}

}  // namespace

Decoder::Decoder(Graph graph, const std::string& name, int64_t context, int64_t threads,
                 const Kernels& kernels)
    : context_(context), pool_(std::make_shared<ThreadPool>(threads)) {
  load(std::move(graph), name, kernels);
}

Decoder::Decoder(Graph graph, const std::string& name, int64_t context, const Decoder& beside)
    : context_(context), pool_(beside.pool_) {
  load(std::move(graph), name, beside.session().context().kernels);
}

void Decoder::load(Graph graph, const std::string& name, const Kernels& kernels) {
  if (!has_port(graph.inputs, "input_ids") || !has_port(graph.outputs, "logits")) {
    throw ModelError("'", name, "' takes ", port_names(graph.inputs), " and gives ",
                     port_names(graph.outputs),
                     "; a language model takes input_ids and gives logits");
  }
  find_caches(graph);
  const Context context{kernels, *pool_};
  optimize(context, graph);
  if (!caches_.empty() && context_ > 0) {
    page(context, graph);
  }
  find_short_context(graph);
  const ValueId logits = std::ranges::find(graph.outputs, "logits", &Port::name)->value;
  if (const auto& shape = graph.values[logits].shape;
      shape && !shape->empty() && shape->back().is_constant()) {
    vocabulary_ = shape->back().value();
  }
  select_logits(graph);
  session_ = std::make_unique<Session>(std::move(graph), context);
}

void Decoder::page(const Context& context, Graph& graph) {
  try {
    const Windows windows = find_windows(context, graph, context_);
    has_window_ =
        std::ranges::any_of(windows, [](const auto& own) { return own.second < INT64_MAX; });
    PagedGraph paged = page_caches(context, graph, windows);
    if (windows.empty() || reads_elements(paged.graph, kPastPrefix)) {
      return;
    }
    graph = std::move(paged.graph);
    page_bytes_ = paged.page_bytes;
    grows_in_place_ = true;
    takes_batches_ = treats_tokens_apart(context, graph);
  } catch (const Error&) {  // it cannot take the trial's shapes, but may well take a user's
    return;
  }
}

// Only pages can be computed again, and only at one length. Otherwise the context ends there.
void Decoder::find_short_context(const Graph& graph) {
  std::set<int64_t> limits;
  for (const Node& node : graph.nodes) {
    if (node.op == "IsLongContext") {
      limits.insert(graph.values[node.input(1)].constant.integer_at(0));
    }
  }
  if (limits.size() == 1 && grows_in_place_) {
    short_context_ = *limits.begin();
  } else if (!limits.empty()) {
    limit_context(*limits.begin());
  }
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
    const Cache& cache =
        caches_.emplace_back(Cache{port.name, output, (*shape)[1].value(), (*shape)[3].value()});
    page_bytes_ =
        checked_add(page_bytes_, bytes_of(DType::kFloat32, {cache.heads, kPageTokens, cache.size}));
  }
}

// The model takes some of the feeds, in dtypes of its own.
std::vector<Tensor> Decoder::run_session(const std::vector<std::string>& outputs, Feeds feeds,
                                         const RunOptions& options) {
  const Graph& graph = session_->graph();
  std::erase_if(feeds, [&](const auto& feed) { return !has_port(graph.inputs, feed.first); });
  for (const Port& port : graph.inputs) {
    feeds[port.name] = cast(*pool_, feeds[port.name], graph.values[port.value].dtype);
  }
  const int64_t wanted = feeds[kLogitRows].count();
  std::vector<Tensor> results = session_->run(outputs, feeds, options);
  results[0] =
      cast(*pool_, results[0], DType::kFloat32).reshaped({wanted, results[0].shape().back()});
  return results;
}

Tensor Decoder::run_paged(std::span<const Segment> segments) {
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> logit_rows;
  std::vector<PagedSegment> paged;
  for (const auto& [tokens, past, wanted, caches, is_long] : segments) {
    const int64_t count = std::ssize(tokens) - past;
    ids.insert(ids.end(), tokens.begin() + past, tokens.end());
    append_counting(positions, past, count);
    append_counting(logit_rows, std::ssize(ids) - wanted, wanted);
    std::vector<uint8_t*>& pages = paged.emplace_back(PagedSegment{{}, past, count, is_long}).pages;
    for (Tensor& page : *caches) {
      pages.push_back(page.data<uint8_t>());
    }
  }
  Feeds feeds{{"input_ids", row_of(ids)},
              {"position_ids", row_of(positions)},
              {kLogitRows, Tensor::of(logit_rows)}};
  if (const Segment& only = segments.front(); !takes_batches_) {
    feeds["attention_mask"] = row_of(std::vector<int64_t>(only.tokens.size(), 1));
    for (const Cache& cache : caches_) {  // of which it reads only the shape
      feeds[cache.input] =
          Tensor(DType::kFloat32, {1, cache.heads, only.past, cache.size}, nullptr);
    }
  }
  return run_session({"logits"}, std::move(feeds), {.segments = &paged})[0];
}

Tensor Decoder::run_copying(const Segment& segment) {
  const int64_t past = caches_.empty() ? 0 : segment.past;
  const int64_t count = std::ssize(segment.tokens) - past;
  std::vector<int64_t> positions;
  std::vector<int64_t> logit_rows;
  append_counting(positions, past, count);
  append_counting(logit_rows, count - segment.wanted, segment.wanted);
  Feeds feeds{{"input_ids", row_of({segment.tokens.begin() + past, segment.tokens.end()})},
              {"attention_mask", row_of(std::vector<int64_t>(past + count, 1))},
              {"position_ids", row_of(positions)},
              {kLogitRows, Tensor::of(logit_rows)}};
  std::vector<std::string> outputs{"logits"};
  for (size_t index = 0; index < caches_.size(); ++index) {
    const auto& [input, output, heads, size] = caches_[index];
    feeds[input] =
        past == 0 ? Tensor(DType::kFloat32, {1, heads, 0, size}) : (*segment.caches)[index];
    outputs.push_back(output);
  }
  const std::vector<Tensor> results = run_session(outputs, std::move(feeds), {});
  segment.caches->assign(results.begin() + 1, results.end());
  return results[0];
}

Tensor Decoder::run(std::span<const Segment> segments) {
  if (segments.empty() || (segments.size() > 1 && !takes_batches_)) {
    throw ValueError("a run has ", segments.size(),
                     " segments; it needs one, or more if the model takes batches");
  }
  for (const auto& [tokens, past, wanted, caches, is_long] : segments) {
    const int64_t count = std::ssize(tokens) - past;
    if (past < 0 || count < 1 || wanted < 0 || wanted > count) {
      throw ValueError("the logits of ", wanted, " tokens are wanted, and ", count, " are given");
    }
    if (std::ssize(tokens) > context_) {
      throw ValueError("the sequence has ", tokens.size(),
                       " tokens, and the model's context holds ", context_);
    }
  }
  return grows_in_place_ ? run_paged(segments) : run_copying(segments.front());
}

Tensor Decoder::feed(State& state, std::span<const int64_t> tokens, int64_t wanted) {
  std::vector<int64_t> all = state.tokens;
  all.insert(all.end(), tokens.begin(), tokens.end());
  while (grows_in_place_ && state.capacity < std::min(std::ssize(all), context_)) {
    state.caches.push_back(new_page());
    state.capacity += kPageTokens;
  }
  const bool is_long = std::ssize(all) > short_context_;
  const int64_t known = std::ssize(state.tokens);
  const int64_t past = is_long && known <= short_context_ ? 0 : known;
  Tensor logits = run(std::array{Segment{all, past, wanted, &state.caches, is_long}});
  state.tokens = std::move(all);
  return logits;
}

}  // namespace samebits
