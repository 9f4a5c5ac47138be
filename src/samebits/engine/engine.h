// Generates for many requests at once. Any thread may call any function at any time.
//
// A request's events are the same bytes whatever else runs, whatever the cache holds or evicts, and
// with or without speculation. The engine starts no thread: whoever wants events calls step().
#pragma once
#include <condition_variable>
#include <mutex>
#include <thread>

#include "samebits/engine/scheduler.h"

namespace samebits {

class Engine {
 public:
  // The decoder must outlive the engine.
  explicit Engine(Decoder& decoder, const EngineOptions& options = {});

  // Returns the request's id. Throws ValueError if it is not valid, or can never fit in the cache.
  int64_t add(Request request);
  // Gives a constrained request the mask for one more draw, as mask_logits() takes it.
  void allow(int64_t id, TokenMask mask);
  // Frees the request and its events, at once or else when the running step ends. An id that has
  // ended is ignored.
  void cancel(int64_t id);

  // Runs the model once, or waits for the run that another thread has begun. Returns false if no
  // request could go on.
  bool step();
  // The request's next events. After the one that finishes it, the id has ended.
  std::vector<Event> take(int64_t id, size_t most = SIZE_MAX);

  // The most tokens of one request that the cache can hold. The last one written needs no room.
  int64_t longest_sequence() const { return longest_sequence_; }
  // As they were when the last step ended.
  EngineCounts counts() const;

 private:
  // Passes on what was left for the scheduler, and what it has to tell. Only between steps.
  void exchange();

  const Decoder& decoder_;
  Scheduler scheduler_;
  int64_t longest_sequence_;

  mutable std::mutex mutex_;
  std::condition_variable step_ended_;
  // While this is set, that thread alone touches the scheduler.
  std::optional<std::thread::id> stepper_;
  int64_t ended_steps_ = 0;
  int64_t next_id_ = 1;
  std::list<Sequence> arrivals_;
  std::multimap<int64_t, TokenMask> masks_;
  // Each request that has not ended or been cancelled has an entry.
  std::map<int64_t, std::vector<Event>> events_;
  EngineCounts counts_;
};

}  // namespace samebits
