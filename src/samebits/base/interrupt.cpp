#include "samebits/base/interrupt.h"

#include <atomic>
#include <cstdint>
#include <ctime>

namespace samebits {

namespace {

// Python's handler may wait 5 ms for another thread's turn, so it cannot be called much more often.
constexpr int64_t kPollMilliseconds = 200;

std::atomic<void (*)()> interrupt_handler = nullptr;
thread_local int open_handlers = 0;

struct OpenHandler {
  OpenHandler() { ++open_handlers; }
  ~OpenHandler() { --open_handlers; }
};

int64_t coarse_milliseconds() {
  timespec now{};
#ifdef CLOCK_MONOTONIC_COARSE
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

}  // namespace

void set_interrupt_handler(void (*handler)()) { interrupt_handler = handler; }

void poll_interrupt() {
  thread_local int64_t due = 0;
  const auto handler = interrupt_handler.load(std::memory_order_relaxed);
  if (handler == nullptr) {
    return;
  }
  if (const int64_t now = coarse_milliseconds(); now >= due) {
    due = now + kPollMilliseconds;
    const OpenHandler open;
    handler();
  }
}

int interrupt_depth() { return open_handlers; }

}  // namespace samebits
