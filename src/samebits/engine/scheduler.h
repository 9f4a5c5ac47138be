// Decides which tokens of which sequences go into each run of the model. For one thread at a time.
//
// A step has one token of every sequence that is decoding, guesses while the run has rows to spare,
// and then pieces of prompts. Older sequences come first, for rows and for memory.
#pragma once
#include "samebits/engine/sequence.h"

namespace samebits {

struct EngineOptions {
  // The most bytes that the cache may take, with the draft's. By default it has room for a whole
  // context, and for 1 GiB if that is more.
  std::optional<int64_t> cache_memory = {};
  // Speculates from each sequence's own tokens, or with a smaller model that outlives the engine.
  bool looks_up = false;
  Decoder* draft = nullptr;
};

struct EngineCounts {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t pages_in_use = 0;
  int64_t pages_allocated = 0;
  // These only grow.
  int64_t steps = 0;
  int64_t evictions = 0;
  int64_t guessed = 0;
  int64_t accepted = 0;
};

class Scheduler {
 public:
  Scheduler(Decoder& decoder, const EngineOptions& options);

  // The most tokens that the cache can hold of one sequence.
  int64_t longest_sequence() const;
  // In the order of their arrival.
  std::list<Sequence>& sequences() { return sequences_; }
  void remove_if(FunctionRef<bool(const Sequence&)> is_gone);
  // Returns false if no sequence could go on. If it throws, as on an interrupt, it can be repeated.
  bool step();
  EngineCounts counts() const;

 private:
  struct Slot {
    Sequence* sequence;
    // From the sequence's start to the end of this run, with the guesses last.
    std::vector<int64_t> tokens;
    int64_t guesses = 0;
  };

  Scheduler(Decoder& decoder, const EngineOptions& options, std::pair<int64_t, int64_t> pages);

  std::vector<Slot> schedule();
  void add_guesses(std::vector<Slot>& slots);
  void add_prompts(std::vector<Slot>& slots);
  bool make_room(Sequence& sequence);
  bool admit(Sequence& sequence);
  bool will_be_cached(const Sequence& sequence);
  void release(Sequence& sequence);
  bool unblock();
  void run(std::span<Slot> slots);
  void accept(Slot& slot, std::span<Event> events);

  Decoder& decoder_;
  PagePool pool_;
  std::unique_ptr<Drafter> drafter_;
  std::list<Sequence> sequences_;
  EngineCounts counts_;
  int64_t blocked_steps_ = 0;
};

}  // namespace samebits
