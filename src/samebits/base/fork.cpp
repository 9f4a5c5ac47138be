#include "samebits/base/fork.h"

#include <pthread.h>

#include <atomic>

namespace samebits {

namespace {

struct ForkState {
  ForkState() {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] {
                     ++get().generation;
                     get().mutex.unlock();
                   });
  }

  static ForkState& get() {
    static ForkState state;
    return state;
  }

  std::mutex mutex;
  std::atomic<int> generation = 0;
};

}  // namespace

int fork_generation() { return ForkState::get().generation.load(std::memory_order_relaxed); }

std::mutex& fork_safe_mutex() { return ForkState::get().mutex; }

}  // namespace samebits
