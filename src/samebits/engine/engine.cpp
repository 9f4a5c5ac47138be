#include "samebits/engine/engine.h"

#include <utility>

#include "samebits/base/interrupt.h"

namespace samebits {

Engine::Engine(Decoder& decoder, const EngineOptions& options)
    : decoder_(decoder),
      scheduler_(decoder, options),
      longest_sequence_(scheduler_.longest_sequence()) {}

int64_t Engine::add(Request request) {
  const int64_t prompt = std::ssize(request.prompt);
  const int64_t max_tokens = request.max_tokens;
  const std::lock_guard lock(mutex_);
  Sequence sequence(next_id_, std::move(request), decoder_);
  if (sequence.longest() > longest_sequence_) {
    throw ValueError("the prompt has ", prompt, " tokens and max_tokens is ", max_tokens,
                     ", but the cache holds ", longest_sequence_,
                     " tokens; ask for fewer, or raise cache_memory");
  }
  arrivals_.push_back(std::move(sequence));
  events_[next_id_];
  return next_id_++;
}

void Engine::allow(int64_t id, TokenMask mask) {
  const std::lock_guard lock(mutex_);
  masks_.emplace(id, std::move(mask));
}

void Engine::cancel(int64_t id) {
  const std::lock_guard lock(mutex_);
  if (events_.erase(id) > 0 && !stepper_) {
    exchange();
  }
}

void Engine::exchange() {
  scheduler_.sequences().splice(scheduler_.sequences().end(), arrivals_);
  for (Sequence& sequence : scheduler_.sequences()) {
    for (auto [mask, end] = masks_.equal_range(sequence.id); mask != end; ++mask) {
      sequence.masks.push_back(std::move(mask->second));
    }
    if (const auto found = events_.find(sequence.id); found != events_.end()) {
      std::ranges::move(sequence.events, std::back_inserter(found->second));
    }
    sequence.events.clear();
  }
  masks_.clear();
  scheduler_.remove_if([&](const Sequence& sequence) {
    return sequence.is_finished() || !events_.contains(sequence.id);
  });
  counts_ = scheduler_.counts();
}

bool Engine::step() {
  std::unique_lock lock(mutex_);
  if (stepper_ == std::this_thread::get_id()) {
    throw ValueError("a signal's handler cannot generate with the generator that it interrupted");
  }
  if (stepper_) {
    const auto has_ended = [this, seen = ended_steps_] { return ended_steps_ != seen; };
    while (!step_ended_.wait_for(lock, std::chrono::milliseconds(100), has_ended)) {
      lock.unlock();
      poll_interrupt();
      lock.lock();
    }
    return true;
  }
  exchange();
  stepper_ = std::this_thread::get_id();
  lock.unlock();
  const auto end_step = [&] {
    lock.lock();
    stepper_.reset();
    ++ended_steps_;
    step_ended_.notify_all();
    exchange();
  };
  bool has_run = false;
  try {
    has_run = scheduler_.step();
  } catch (...) {
    end_step();
    throw;
  }
  end_step();
  return has_run;
}

std::vector<Event> Engine::take(int64_t id, size_t most) {
  const std::lock_guard lock(mutex_);
  const auto found = events_.find(id);
  if (found == events_.end()) {
    throw ValueError("there is no request ", id, "; it has ended, or was cancelled");
  }
  std::vector<Event>& all = found->second;
  const auto end = all.begin() + static_cast<int64_t>(std::min(most, all.size()));
  std::vector<Event> events(std::make_move_iterator(all.begin()), std::make_move_iterator(end));
  all.erase(all.begin(), end);
  if (!events.empty() && events.back().finish != Finish::kNotYet) {
    events_.erase(found);
  }
  return events;
}

EngineCounts Engine::counts() const {
  const std::lock_guard lock(mutex_);
  EngineCounts counts = counts_;
  counts.waiting += std::ssize(arrivals_);
  return counts;
}

}  // namespace samebits
