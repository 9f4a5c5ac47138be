// Runs a language model a few tokens at a time. engine/engine.h schedules many requests on it.
//
// The model has Optimum's names: it takes input_ids, and may take attention_mask, position_ids and
// past_key_values.N.key and .value; it gives logits, and present.N.key and .value.
#pragma once
#include <span>

#include "samebits/runtime/session.h"

namespace samebits {

class Decoder {
 public:
  // The keys and values of the tokens so far. A thread needs one of its own.
  struct State {
    std::vector<int64_t> tokens;
    std::vector<Tensor> caches;
    int64_t capacity = 0;
  };

  // One sequence's part of a run: its tokens from `past` on, with logits for the last `wanted`.
  struct Segment {
    std::span<const int64_t> tokens;
    int64_t past;
    int64_t wanted;
    // Pages with room for all the tokens, or else the model's own tensors, which the run replaces.
    std::vector<Tensor>* caches;
    // Whether the whole sequence, with its cache, is computed as one that passes short_context().
    bool is_long = false;
  };

  // `context` is the most tokens that a sequence may have.
  Decoder(const std::filesystem::path& path, int64_t context, int64_t threads,
          const Kernels& kernels);
  // `name` stands for the model in messages.
  Decoder(Graph graph, const std::string& name, int64_t context, int64_t threads,
          const Kernels& kernels);
  // On the threads and the backend of another decoder, as a draft for it.
  Decoder(Graph graph, const std::string& name, int64_t context, const Decoder& beside);

  // Appends tokens, and returns the logits of the last `wanted` of them, as [wanted, vocabulary].
  // They are the same bytes however the sequence was split into calls, on either side of
  // short_context().
  Tensor feed(State& state, std::span<const int64_t> tokens, int64_t wanted);

  // The wanted logits of one segment after another's. There may be several only if it takes
  // batches.
  Tensor run(std::span<const Segment> segments);

  // Whether the cache is in pages of kPageTokens. If not, each call copies the cache, or computes
  // the whole sequence if the model has none.
  bool grows_in_place() const { return grows_in_place_; }
  // Whether it is known that a token's bytes never depend on which others share its run.
  bool takes_batches() const { return takes_batches_; }
  // What kPageTokens tokens take in the cache.
  int64_t page_bytes() const { return page_bytes_; }
  Tensor new_page() const { return Tensor::zeros(DType::kUInt8, {page_bytes_}); }
  int64_t context_length() const { return context_; }
  // Lowers the context. Call it before an Engine is made.
  void limit_context(int64_t tokens) { context_ = std::min(context_, tokens); }
  // Whether it is known that some layer sees only a window of the tokens.
  bool has_window() const { return has_window_; }
  // A longer sequence has other keys from its first token on, as with LongRoPE. For most models it
  // is the largest int64.
  int64_t short_context() const { return short_context_; }
  // The largest int64 if the model does not say.
  int64_t vocabulary() const { return vocabulary_; }
  const Session& session() const { return *session_; }

 private:
  struct Cache {
    std::string input;
    std::string output;
    int64_t heads;
    int64_t size;
  };

  void load(Graph graph, const std::string& name, const Kernels& kernels);
  void find_caches(Graph& graph);
  void find_short_context(const Graph& graph);
  void page(const Context& context, Graph& graph);
  std::vector<Tensor> run_session(const std::vector<std::string>& outputs, Feeds feeds,
                                  const RunOptions& options);
  Tensor run_paged(std::span<const Segment> segments);
  Tensor run_copying(const Segment& segment);

  int64_t context_;
  int64_t vocabulary_ = INT64_MAX;
  int64_t short_context_ = INT64_MAX;
  int64_t page_bytes_ = 0;
  std::vector<Cache> caches_;
  bool grows_in_place_ = false;
  bool takes_batches_ = false;
  bool has_window_ = false;
  std::shared_ptr<ThreadPool> pool_;
  std::unique_ptr<Session> session_;
};

}  // namespace samebits
