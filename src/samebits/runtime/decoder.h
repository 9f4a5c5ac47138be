// Runs a language model a few tokens at a time, for one sequence.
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

  // `context` is the most tokens that a sequence may have.
  Decoder(const std::filesystem::path& path, int64_t context, int64_t threads,
          const Kernels& kernels);
  // `name` stands for the model in messages.
  Decoder(Graph graph, const std::string& name, int64_t context, int64_t threads,
          const Kernels& kernels);

  // Appends tokens, and returns the logits of the last `wanted` of them, as [wanted, vocabulary].
  // They are the same bytes however the sequence was split into calls.
  Tensor feed(State& state, std::span<const int64_t> tokens, int64_t wanted);

  // If not, each call copies the cache, or computes the whole sequence if the model has none.
  bool grows_in_place() const { return grows_in_place_; }
  const Session& session() const { return *session_; }

 private:
  struct Cache {
    std::string input;
    std::string output;
    int64_t heads;
    int64_t size;
    bool holds_keys;
  };

  void find_caches(Graph& graph);
  bool takes(std::string_view name) const;
  void reserve(State& state, int64_t tokens) const;
  Feeds feeds_for(State& state, std::span<const int64_t> tokens, int64_t wanted) const;

  int64_t context_;
  std::vector<Cache> caches_;
  bool grows_in_place_ = false;
  std::unique_ptr<Session> session_;
};

}  // namespace samebits
